"""Fine-tunes a checkpoint on packed documents, with Optax and Orbax.

    pip install ".[flax]" tokenizers
    python examples/fine_tune.py path/to/checkpoint documents.txt run --steps 200

Blank lines part the file's documents. The checkpoint is a folder with a `tokenizer.json`, such as
`hf download Qwen/Qwen3.5-0.8B` gives. The weights and the optimiser's state are sharded over all of
this host's devices. Start it again and it goes on from the last step that it saved in `run/steps`.
At the end, `run/model` is a checkpoint for transformers and for `generate_text.py`. With `--lora`,
only adapters are trained, and the result is `run/adapter`, for PEFT and for `--adapter` there.
"""

import argparse
import re
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax  # type: ignore[import-untyped]
import orbax.checkpoint as ocp  # type: ignore[import-untyped]
from flax import nnx
from tokenizers import Tokenizer

from q7x2_jax.models import CausalLM

TOKENIZER_FILES = (
    "tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json "
    "merges.txt chat_template.* additional_chat_templates/*"
)


def copy_tokenizer(source: Path, target: Path) -> None:
    """All of its files, which also hold the chat template and the token that ends a turn."""
    for path in (x for pattern in TOKENIZER_FILES.split() for x in source.glob(pattern)):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if copy.resolve() != path.resolve():
            shutil.copyfile(path, copy)


def pack(documents: Sequence[Sequence[int]], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of token ids and of segment ids. The last row ends in padding, which has the id 0."""
    tokens = np.concatenate(documents)
    segments = np.repeat(np.arange(1, len(documents) + 1), [len(x) for x in documents])
    both = np.pad([tokens, segments], ((0, 0), (0, -len(tokens) % length))).astype(np.int32)
    return both[0].reshape(-1, length), both[1].reshape(-1, length)


def matrix_axes(path: Any, weight: Any) -> optax.contrib.MuonDimensionNumbers | None:
    """A projection's input and output axes, or None for any other parameter.

    Go by the name, never by the rank: `a_log` and `dt_bias` have two axes, and most projections
    have more, since they keep their heads apart.
    """
    name, axes = path[-2].key, tuple(range(weight.ndim))
    if name.startswith("lora_"):
        return optax.contrib.MuonDimensionNumbers(*axes[-2:])
    if not name.endswith("_kernel"):
        return None
    if name == "out_kernel":
        return optax.contrib.MuonDimensionNumbers(axes[:-1], axes[-1])
    first = int(name.startswith("experts_"))  # Each expert is a matrix of its own.
    return optax.contrib.MuonDimensionNumbers(first, axes[first + 1 :])


def make_optimizer(name: str, rate: float) -> optax.GradientTransformation:
    """Weight decay and Muon act on the projections alone."""
    if name == "muon":
        axes = partial(jax.tree.map_with_path, matrix_axes)
        return optax.contrib.muon(
            rate, weight_decay=0.1, muon_weight_dimension_numbers=axes, consistent_rms=0.2
        )
    is_projection = partial(jax.tree.map_with_path, lambda *leaf: matrix_axes(*leaf) is not None)
    return optax.adamw(rate, weight_decay=0.1, mask=is_projection)


def train(arguments: argparse.Namespace) -> None:
    tokenizer = Tokenizer.from_buffer((arguments.checkpoint / "tokenizer.json").read_bytes())
    texts = re.split(r"\n\s*\n", arguments.documents.read_text(encoding="utf-8-sig").strip())
    if not any(texts):
        raise ValueError(f"{arguments.documents} has no text")
    model = CausalLM.from_pretrained(
        arguments.checkpoint,
        dtype=arguments.dtype,
        param_dtype=None if arguments.lora else "float32",  # 16 bits would lose small updates.
        sharding={"embed": "data", "heads": "tensor"},
        remat=arguments.remat,
    )
    end = list(model.eos_token_ids[:1])
    rows = pack([x.ids + end for x in tokenizer.encode_batch(texts)], arguments.length)
    if arguments.lora:
        model.add_lora(arguments.lora, rngs=nnx.Rngs(0))
    graph, weights, *frozen = nnx.split(model, nnx.LoRAParam if arguments.lora else nnx.Param, ...)
    del model  # Its arrays are given away in the first step.
    rate = arguments.rate if arguments.rate is not None else 2e-4 if arguments.lora else 2e-5
    optimizer = make_optimizer(arguments.optimizer, rate)
    state = {"weights": weights, "optimizer": optimizer.init(weights)}

    @partial(jax.jit, donate_argnums=0)
    def take_step(state: Any, frozen: Any, ids: Any, segment_ids: Any) -> tuple[Any, jax.Array]:
        loss, gradients = jax.value_and_grad(
            lambda weights: nnx.merge(graph, weights, *frozen).loss(ids, segment_ids=segment_ids)
        )(state["weights"])
        updates, moments = optimizer.update(gradients, state["optimizer"], state["weights"])
        return {
            "weights": optax.apply_updates(state["weights"], updates),
            "optimizer": moments,
        }, loss

    options = ocp.CheckpointManagerOptions(save_interval_steps=arguments.save_every, max_to_keep=2)
    with ocp.CheckpointManager(arguments.run.resolve() / "steps", options=options) as saved:
        if done := saved.latest_step() or 0:
            like = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
            del state, weights  # Two copies might not fit.
            state = saved.restore(done, args=ocp.args.StandardRestore(like))
        for step in range(done + 1, arguments.steps + 1):
            chosen = np.random.default_rng(step).integers(len(rows[0]), size=arguments.batch)
            state, loss = take_step(state, frozen, *(x[chosen] for x in rows))
            print(f"step {step}: loss {loss:.5f}")
            saved.save(step, args=ocp.args.StandardSave(state), force=step == arguments.steps)
    tuned = nnx.merge(graph, state["weights"], *frozen)
    if arguments.lora:
        tuned.save_adapter(arguments.run / "adapter", base_model=str(arguments.checkpoint))
    else:
        tuned.save_pretrained(arguments.run / "model")
        copy_tokenizer(arguments.checkpoint, arguments.run / "model")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("checkpoint", "documents", "run"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=8, help="the rows of a step")
    parser.add_argument("--length", type=int, default=1024, help="the tokens of a row")
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw")
    parser.add_argument("--rate", type=float, help="2e-5 by default, and 2e-4 with --lora")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters of this rank")
    parser.add_argument("--dtype", default="bfloat16", help="of the activations")
    parser.add_argument("--remat", action="store_true", help="trade time for memory")
    parser.add_argument("--tensor", type=int, default=1, help="the devices that share the heads")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    arguments = parser.parse_args(argv)
    if arguments.tensor < 1 or jax.device_count() % arguments.tensor:
        parser.error(f"--tensor must divide the {jax.device_count()} devices")
    shape = jax.device_count() // arguments.tensor, arguments.tensor
    try:
        with jax.set_mesh(
            jax.make_mesh(shape, ("data", "tensor"), (jax.sharding.AxisType.Auto,) * 2)
        ):
            train(arguments)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
