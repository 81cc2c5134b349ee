"""The `q7x2` command."""

from pathlib import Path
from typing import Annotated

import typer

from q7x2_jax._command.estimate import estimate_model
from q7x2_jax._command.profile import profile_grid
from q7x2_jax._command.shapes import write_grid
from q7x2_jax._command.terminal import plain_errors, say, show
from q7x2_jax._core.writing import check_writable
from q7x2_jax.shapes import built_in_models
from q7x2_jax.shapes._grid_file import find_op
from q7x2_jax.shapes._grids import GRIDS, ROPE

app = typer.Typer(
    help="Shape grids, measurements and cost estimates for language models on GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_MODELS = f"Built-in models: {', '.join(built_in_models())}."
_OPS = f"Ops: {', '.join(GRIDS)}."


def _output(help: str) -> object:
    return typer.Option("--output", "-o", metavar="FILE", help=help)


@app.command("shapes", epilog=f"{_OPS}\n\n{_MODELS}")
def _shapes(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            help="Built-in models, or paths of config.json. By default, every built-in model.",
        ),
    ] = None,
    op: Annotated[str, typer.Option("--op", metavar="OP", help="The op's name.")] = ROPE,
    output: Annotated[
        Path | None, _output("Write here. A grid that is already there gains the rows it lacks.")
    ] = None,
) -> None:
    """Write the shapes that an op meets on one GPU, as CSV."""
    with plain_errors():
        write_grid(_known(op), models, output)


@app.command("profile", epilog=_OPS)
def _profile(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A grid, as from q7x2 shapes.")],
    op: Annotated[
        str, typer.Option("--op", metavar="OP", help="The op of rows that name none.")
    ] = ROPE,
    output: Annotated[Path | None, _output("Write here, and leave the grid as it is.")] = None,
    repeats: Annotated[
        int, typer.Option(min=1, max=10_000, metavar="N", help="Timed calls for each row.")
    ] = 20,
    redo: Annotated[
        bool, typer.Option("--redo", help="Also measure the rows that have durations.")
    ] = False,
) -> None:
    """Run each row of a grid on this machine and fill in its durations.

    Each row is saved as it finishes. After an interruption, the same command goes on.
    """
    with plain_errors():
        status = profile_grid(file, output or file, _known(op), repeats=repeats, redo=redo)
    raise typer.Exit(status)


@app.command("estimate", epilog=_MODELS)
def _estimate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A built-in model, or the path of a config.json.")
    ],
    tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The length of each prompt.")],
    batch: Annotated[int, typer.Option(min=1, metavar="B", help="The number of prompts.")] = 1,
    tp: Annotated[int, typer.Option(min=1, metavar="N", help="Tensor-parallel GPUs.")] = 1,
    device: Annotated[
        str, typer.Option(metavar="D", help="H100, H200, A100, or a file from q7x2 calibrate.")
    ] = "H100",
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a Chrome trace, for Perfetto.")
    ] = None,
) -> None:
    """Estimate a model's prefill and decode time. It needs no GPU and no weights."""
    with plain_errors():
        estimate_model(model, tokens=tokens, batch=batch, tp=tp, device=device, trace=trace)


@app.command("calibrate")
def _calibrate(output: Annotated[Path, _output("Where to write the profile.")]) -> None:
    """Measure this machine's GPU, and write a device profile for --device."""
    from q7x2_jax.cost._calibration import calibrate

    with plain_errors():
        check_writable(output)
        show(calibrate(output, progress=say))


def _known(name: str) -> str:
    if (op := find_op(name)) not in GRIDS:
        raise ValueError(f"--op must be one of {', '.join(GRIDS)}, got {name!r}")
    return op


def main() -> None:
    app(prog_name="q7x2")
