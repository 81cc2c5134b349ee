"""flash-linear-attention's own functions with q7x2 installed, against their definitions.

transformers runs on FLA wherever it can import it. So keep FLA out of the environment of the other
tests, and put it on `PYTHONPATH` for this file alone.
"""

import inspect
import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest
import torch
from torch.nn import functional
from torch.utils import checkpoint

import q7x2_jax
from q7x2_jax._core.dispatch import warn_once
from tests.support import assert_close
from torch_bridge import fla

needs_fla = pytest.mark.skipif(not find_spec("fla"), reason="needs flash-linear-attention")
RULES = {
    "chunk_gated_delta_rule": ("gated_delta_rule", "naive_recurrent_gated_delta_rule"),
    "chunk_kda": ("kda", "naive_recurrent_kda"),
}
LENGTH, BOUNDS = 20, [0, 2, 20]


@pytest.fixture
def installed():
    """Yields a function that gives the calls since the test began."""
    warn_once.cache_clear()
    before = fla.calls()
    fla.install()
    yield lambda: dict(fla.calls() - before)
    fla.uninstall()


def flas(name):
    if name == "causal_conv1d":
        folder = "conv" if resolve_name("fla:__version__").startswith("0.5") else "causal_conv1d"
        return resolve_name(f"fla.modules.{folder}:causal_conv1d")
    return resolve_name(f"fla.ops.{RULES[name][0]}:{name}")


def random(device, **shapes):
    generator = torch.Generator().manual_seed(0)
    return {k: torch.randn(x, generator=generator).to(device) for k, x in shapes.items()}


def rule_inputs(name, device="cpu"):
    heads, channels = (1, LENGTH, 2), (1, LENGTH, 2, 16)
    x = random(
        device,
        **dict.fromkeys("qkv", channels),
        g=channels if name == "chunk_kda" else heads,
        beta=heads,
        initial_state=(1, 2, 16, 16),
    )
    x |= {"k": x["k"] / 4, "g": -x["g"].abs() / 8, "beta": x["beta"].sigmoid()}
    return {name: each.requires_grad_() for name, each in x.items()}


def assert_same(got, wanted, inputs):
    """The results and their gradients."""
    found = []
    for results in (got, wanted):
        loss = sum((x * random(x.device, w=x.shape)["w"]).sum() for x in results)
        found.append([*results, *torch.autograd.grad(loss, list(inputs.values()))])
    for x, y in zip(*found, strict=True):
        assert_close(x, y, 1e-4)


def eager(run):
    return run


def compiled(run):
    return torch.compile(run, backend="aot_eager")


def checkpointed(run):
    return partial(checkpoint.checkpoint, run, use_reentrant=False)


def selectively_checkpointed(run):
    ops = [torch.ops.q7x2._chunk_gated_delta_rule_forward.default]
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, ops)
    return partial(checkpointed(run), context_fn=contexts)


@needs_fla
@pytest.mark.parametrize("mode", [selectively_checkpointed, eager, compiled, checkpointed])
@pytest.mark.parametrize("name", RULES)
def test_a_rule(name, mode, installed, device):
    x, (folder, naive) = rule_inputs(name, device), RULES[name]
    rule, naive = flas(name), resolve_name(f"fla.ops.{folder}.naive:{naive}")
    got = mode(lambda *x: rule(*x[:5], None, x[5], True))(*x.values())
    assert installed() == {(name, "q7x2"): 1}
    assert_same(got, naive(**x, output_final_state=True), x)


@needs_fla
@pytest.mark.parametrize("activation", [None, "swish"])
def test_the_convolution(activation, installed, device):
    x = random(device, x=(1, LENGTH, 8), weight=(8, 4), bias=(8,), initial_state=(2, 8, 4))
    x = {name: each.requires_grad_() for name, each in x.items()}
    offsets = torch.tensor(BOUNDS, device=device)
    with torch.autocast(device, torch.bfloat16):
        got, _ = flas("causal_conv1d")(**x, activation=activation, cu_seqlens=offsets)
    pieces = zip(x["initial_state"], x["x"][0].T.tensor_split(BOUNDS[1:-1], 1), strict=True)
    windows = torch.cat([torch.cat(each, 1).unfold(1, 4, 1)[:, 1:] for each in pieces], 1)
    wanted = (windows * x["weight"][:, None]).sum(2).T[None] + x["bias"]
    assert_same([got], [functional.silu(wanted) if activation else wanted], x)
    assert installed() == {("causal_conv1d_fwd", "q7x2"): 1, ("causal_conv1d_bwd", "q7x2"): 1}


@pytest.fixture
def theirs(monkeypatch):
    """Stands in for the kernels of FLA's `chunk_kda`, which need a GPU."""
    module = sys.modules[inspect.unwrap(flas("chunk_kda")).__module__]
    monkeypatch.setattr(module.ChunkKDAFunction, "apply", lambda *_: ("FLA's", None))


@needs_fla
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"return_intermediate_states": True}, "option return_intermediate_states"),
        ({"something_new": 1}, "unexpected keyword arguments: something_new"),
        ({"something_new": []}, "unhashable"),
        ({"v": torch.ones(1, LENGTH, 2, 16).double()}, "float64"),
        ({"v": torch.ones(1, LENGTH, 2, 16, device="meta")}, "got cpu, meta"),
    ],
)
@torch.inference_mode()
def test_a_call_that_cannot_be_served_goes_on_and_says_why_once(options, reason, installed, theirs):
    with pytest.warns(q7x2_jax.FallbackWarning, match=reason) as said:
        for _ in range(2):
            assert flas("chunk_kda")(**rule_inputs("chunk_kda") | options)[0] == "FLA's"
    assert len(said) == 1
    assert installed() == {("chunk_kda", "fla"): 2}


@needs_fla
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_final_state": True}, "output_final_state"),
        ({"residual": torch.ones(1, LENGTH, 8)}, "residual"),
        ({"weight": torch.ones(8, 9)}, "9"),
    ],
)
def test_a_convolution_that_cannot_be_served_says_why(options, reason, installed):
    with pytest.raises(q7x2_jax.FallbackWarning, match=reason):  # The suite makes it an error.
        flas("causal_conv1d")(**random("cpu", x=(1, LENGTH, 8), weight=(8, 4)) | options)


@needs_fla
def test_uninstalling_and_installing_again(installed, theirs):
    rule, x = flas("chunk_kda"), rule_inputs("chunk_kda")
    fla.uninstall()
    assert rule(**x)[0] == "FLA's"
    fla.install()
    assert rule(**x)[0].shape == x["v"].shape
    assert installed() == {("chunk_kda", "q7x2"): 1}


@needs_fla
def test_it_raises_if_flas_back_ends_are_off(monkeypatch):
    monkeypatch.setenv("FLA_DISABLE_BACKEND_DISPATCH", "1")
    with pytest.raises(RuntimeError, match="unset FLA_DISABLE_BACKEND_DISPATCH"):
        fla.install()


def test_it_raises_without_fla(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)
    with pytest.raises(ImportError, match=r"0\.5\.2 or newer, got none.*pip install"):
        fla.install()
    fla.uninstall()


def launch(program, folder):
    """Runs it in a child of the command, as a trainer's launcher does."""
    path = os.pathsep.join([str(folder), *sys.path])
    parent = (
        f"import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', {program!r}]))"
    )
    command = [sys.executable, "-m", "torch_bridge.fla", sys.executable, "-c", parent]
    environment = os.environ | {"PYTHONPATH": path}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@needs_fla
def test_the_command_reaches_a_program_that_knows_only_fla(tmp_path):
    program = "from fla.ops.kda import chunk_kda; import torch; x = torch.ones(1, 3, 1, 16); "
    done = launch(program + "chunk_kda(x, x, x, -x, x[..., 0])", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "FLA's chunk_kda runs on q7x2" in done.stderr


def test_the_command_waits_for_fla_keeps_a_sitecustomize_and_hides_no_failure(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'kept'")
    (tmp_path / "fla.py").write_text("__version__ = '0.4.2'")
    program = """
import sitecustomize, sys
print(sitecustomize.mark, "torch" in sys.modules)
try:
    import fla
except Exception:
    pass
"""
    done = launch(program, tmp_path)
    assert (done.stdout, done.returncode) == ("kept False\n", 1)
    assert "cannot run FLA on q7x2: install needs flash-linear-attention 0.5.2" in done.stderr
