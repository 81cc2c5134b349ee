"""Values on a GPU without a meaning give NaN in their rows, with no wait for the host."""

import contextlib
import threading

import jax
import jax.numpy as jnp
import pytest
import torch

import torch_bridge
from tests.support import assert_close
from tests.support.models import HIDDEN, SIZES, hidden
from tests.support.refusals import assert_refused, cases
from torch_bridge._core import dtypes as _dtypes
from torch_bridge._core import execution as _execution
from torch_bridge._general import run as _general

CASES = cases()


@contextlib.contextmanager
def never_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def tensors(arrays, device):
    return {
        name: torch_bridge.to_torch(jnp.asarray(x)).to(device).clone() for name, x in arrays.items()
    }


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("way", [pytest.param("default", marks=pytest.mark.gpu), "xla", "padded"])
def test_results(monkeypatch, name, way, device):
    if (way, device) == ("default", "cpu"):
        pytest.skip("a CPU's default is XLA")
    # A CPU's values are hidden, as a GPU's are.
    monkeypatch.setattr(_execution, "_readable", lambda _, x: _dtypes.spec(x))
    monkeypatch.setattr(_general, "_runs_exact", lambda *_: way != "padded")
    case = CASES[name]
    options = case.options | {"implementation": None if way == "default" else "xla"}

    def run(arrays):
        given = tensors(arrays, device)
        with never_waiting(device):
            return jax.tree.leaves(getattr(torch_bridge, case.op)(**given, **options))

    assert_refused(case, run)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("attention_mask", [[-torch.inf] + [0] * 8, [1] * 9]),
        ("attention_mask", [[1] * 5 + [2] * 4, [1] * 9]),
        pytest.param("cu_seqlens", [[0, 4, 8, 0], [0, 9, 9, 9]], marks=pytest.mark.gpu),
    ],
)
@torch.no_grad()
def test_the_layer(name, rows, device):
    if (name, device) == ("cu_seqlens", "cpu"):
        pytest.skip("the op can read them, and raises")
    layer, x = (
        torch_bridge.nn.GatedDeltaNet(HIDDEN, **SIZES, device=device),
        hidden(device, length=9),
    )
    run = layer if device == "cuda" else torch.compile(layer, fullgraph=True, backend="eager")
    given = {name: torch.tensor(rows, device=device)}
    with never_waiting(device):
        y, _ = run(x, **given)
    assert y[0].isnan().all()
    assert_close(y[1], layer(x)[0][1], 1e-4)


@torch.no_grad()
def test_a_layer_takes_no_float_zeros_for_padding(device):
    layer = torch_bridge.nn.GatedDeltaNet(HIDDEN, **SIZES, device=device)
    run = layer if device == "cuda" else torch.compile(layer, fullgraph=True, backend="eager")
    x, zeros = hidden(device, length=9), torch.zeros(2, 9, device=device)
    assert run(x, attention_mask=zeros)[0].isnan().all()
    assert not layer(x, attention_mask=zeros.long())[0].any()


@pytest.mark.gpu
def test_an_int64_that_jax_cannot_hold():
    @torch_bridge.jax_op("refusals::halve")
    def halve(numbers):
        return numbers / 2

    fits, huge = torch.tensor([[1, 1, 4], [2**40, 2**40, 2**41]], device="cuda")
    with never_waiting("cuda"):
        results = halve(fits), halve(huge), torch_bridge.cu_seqlens_from_segment_ids(huge[None], 2)
    assert results[0].tolist() == [0.5, 0.5, 2]
    assert results[1].isnan().all()
    assert (results[2] == -1).all()


@pytest.mark.parametrize("is_strided", [False, True])
def test_a_call_of_padding_undoes_no_other_threads_write(monkeypatch, device, is_strided):
    given = tensors(CASES["rule in a pool"].arrays, device)
    given["state_indices"].fill_(-1)
    pool = given["initial_state"] = (
        given["initial_state"].mT if is_strided else given["initial_state"]
    )
    run_padded, wanted = _general._run_padded, pool + 1

    def interrupted(*arguments):
        other = threading.Thread(target=pool.add_, args=(1,))
        other.start()
        other.join()
        return run_padded(*arguments)

    monkeypatch.setattr(_general, "_run_padded", interrupted)
    torch_bridge.recurrent_gated_delta_rule(**given, implementation="xla")
    assert torch.equal(pool, wanted)
