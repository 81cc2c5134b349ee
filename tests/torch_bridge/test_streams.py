"""Streams, buffer lifetimes and CUDA graphs.

Where taking a protection out gives wrong values, a test shows that too.
"""

import gc

import jax
import jax.numpy as jnp
import pytest
import torch

import torch_bridge
from q7x2_jax import FallbackWarning
from tests.support import assert_close
from tests.support.samples import (
    map_tensors,
    results_and_gradients,
    sample_ids,
    samples,
    tensors_of,
)
from torch_bridge import _exchange, to_jax, to_torch
from torch_bridge._direct import compilation, plan
from torch_bridge._general import run as _general

pytestmark = pytest.mark.gpu

MILLISECOND = 2_000_000  # In cycles of `torch.cuda._sleep`.


def used_memory():
    torch.cuda.synchronize()
    gc.collect()
    _exchange.release_finished()
    return torch.cuda.memory_allocated() + jax.devices()[0].memory_stats()["bytes_in_use"]


def wrong_values(implementation, calls):
    """Calls the mask op in turn on two busy streams, each time on a value of its own."""
    streams = [torch.cuda.Stream() for _ in range(2)]
    mask = torch.ones(1, 512, dtype=torch.bool, device="cuda")
    wrong = [torch.zeros((), dtype=torch.int64, device="cuda") for _ in streams]
    torch.cuda.synchronize()
    for call in range(calls):
        with torch.cuda.stream(streams[call % 2]):
            torch.cuda._sleep(MILLISECOND // 20)
            x = torch.full((1, 512, 128), float(call), device="cuda")
            y = torch_bridge.apply_padding_mask(x, mask, implementation=implementation)
            del x
            wrong[call % 2] += (y != call).any()
    torch.cuda.synchronize()
    return int(sum(wrong))


def delay_the_copy(monkeypatch, cycles):
    """Other work gets between XLA's result and torch's copy of it, as it may on a busy card."""
    keep = _general._keep
    monkeypatch.setattr(
        _general, "_keep", lambda *args: (torch.cuda._sleep(cycles), keep(*args))[1]
    )


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_ten_thousand_calls_on_busy_streams(monkeypatch, implementation):
    delay_the_copy(monkeypatch, MILLISECOND // 2)
    wrong_values(implementation, 10)
    before = used_memory()
    assert wrong_values(implementation, 10_000) == 0
    assert used_memory() <= before


@pytest.mark.parametrize("protected", [True, False])
def test_a_result_of_xla_is_held_until_it_is_copied(monkeypatch, protected):
    delay_the_copy(monkeypatch, 10 * MILLISECOND)
    if not protected:
        monkeypatch.setattr(_general, "hold_until_done", lambda *_: None)
    assert (wrong_values("xla", 40) == 0) == protected


def test_kernels_on_the_default_stream_would_be_wrong(monkeypatch):
    monkeypatch.setattr(plan, "raw_stream", lambda _: 0)
    assert wrong_values("triton", 400) > 0


@pytest.mark.parametrize("protected", [True, False])
@pytest.mark.parametrize("side_stream", [True, False])
def test_an_array_dropped_while_torch_reads_it(monkeypatch, protected, side_stream):
    if not protected:
        monkeypatch.setattr(_exchange, "hold_until_done", lambda *_: None)
    fill, copies = jax.jit(lambda value: jnp.full(1 << 20, value)), []
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        for value in range(10):
            tensor = to_torch(fill(float(value)))[5:]
            torch.cuda._sleep(20 * MILLISECOND)
            copies.append(tensor.clone())
            del tensor
    torch.cuda.synchronize()
    assert all((copy == value).all() for value, copy in enumerate(copies)) == protected


def test_a_tensor_dropped_while_jax_reads_it():
    busy, copy = jax.jit(lambda x: x @ x @ x @ x), jax.jit(lambda x, after: x + 0 * after[0, 0])
    matrix, copies = jnp.zeros((8192, 8192)), []
    for value in range(10):
        array = to_jax(torch.full((1 << 20,), float(value), device="cuda"))
        copies.append(copy(array, busy(matrix)))
        del array
        torch.full((1 << 20,), -1.0, device="cuda")
    assert all((x == value).all() for value, x in enumerate(copies))


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_the_host_does_not_wait_for_the_gpu(implementation):
    args, kwargs = samples("cuda")["chunk_gated_delta_rule"][1]
    kwargs["implementation"] = implementation
    results_and_gradients(torch_bridge.chunk_gated_delta_rule, args, kwargs)
    torch.cuda.synchronize()
    torch.cuda._sleep(3000 * MILLISECOND)
    slept = torch.cuda.current_stream().record_event()
    results_and_gradients(torch_bridge.chunk_gated_delta_rule, args, kwargs)
    assert not slept.query()


@pytest.mark.parametrize(("name", "index"), [x for x in sample_ids() if "segment" not in x[0]])
def test_a_cuda_graph_replays_on_new_values(name, index):
    op = getattr(torch.ops.q7x2, name)
    results_and_gradients(op, *samples("cuda")[name][index])
    call, new = (samples("cuda", seed=seed)[name][index] for seed in (0, 1))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = results_and_gradients(op, *call)
    for tensor, values in zip(tensors_of(call), tensors_of(new), strict=True):
        tensor.data.copy_(values)
    graph.replay()
    assert all(map(torch.equal, got, results_and_gradients(op, *new)))


def test_the_general_path_refuses_to_be_captured():
    x = torch.ones(4, 8, device="cuda")
    with (
        pytest.raises(RuntimeError, match="a CUDA graph cannot capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        torch_bridge.gated_rmsnorm(x + 1, x, implementation="xla")


def test_torch_compile_leaves_a_call_through_xla_out_of_its_graphs():
    def norm(x):
        return torch_bridge.gated_rmsnorm(x + 1, x, implementation="xla") * 2

    compiled = torch.compile(norm, fullgraph=True, mode="reduce-overhead")
    for x in torch.randn(4, 3, 64, device="cuda"):
        assert_close(compiled(x), norm(x), 1e-6)


def test_without_a_compiler_it_warns_once_and_takes_the_general_path(monkeypatch):
    def missing(*_, **__):
        raise ImportError("No module named 'triton'")

    monkeypatch.setattr(compilation, "compile_ir", missing)
    x = torch.randn(3, 77, device="cuda")
    with pytest.warns(FallbackWarning, match="cannot launch its kernels directly.*triton"):
        got = torch_bridge.gated_rmsnorm(x, x)
    assert_close(got, torch_bridge.gated_rmsnorm(x.cpu(), x.cpu()), 1e-5)
    torch_bridge.gated_rmsnorm(x[:2], x[:2])  # A second warning would be an error here.


def test_a_huge_int64_slot_is_past_the_pool_or_a_padding_row():
    args, kwargs = samples("cuda")["recurrent_gated_delta_rule"][1]
    before = kwargs["initial_state"].clone()
    kwargs["state_indices"] = torch.tensor([2**32, -(2**32) + 1], device="cuda")
    for implementation in ("triton", "xla"):
        out, pool = torch_bridge.recurrent_gated_delta_rule(
            *args, **kwargs, implementation=implementation
        )
        assert out[0].isnan().all() and not out[1].any()
        assert torch.equal(pool, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_both_compilers_agree_at_full_size(dtype):
    """The direct path compiles with the `triton` package, and JAX with a Triton of its own."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 4200, heads, 128, device="cuda", dtype=dtype) for heads in (1, 1, 2))
    g, beta = torch.rand(2, 1, 4200, 2, device="cuda")
    kwargs = {"g": g * torch.tensor([-0.2, 0], device="cuda"), "beta": beta, "normalize_qk": True}
    args, kwargs = map_tensors(lambda x: x.requires_grad_(), ((q, k, v), kwargs))
    got, wanted = (
        results_and_gradients(
            torch_bridge.chunk_gated_delta_rule, args, kwargs | {"implementation": name}
        )
        for name in ("triton", "xla")
    )
    for x, y in zip(got, wanted, strict=True):
        assert_close(x, y, 1e-4 if dtype is torch.float32 else 1e-2)
