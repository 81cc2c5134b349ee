"""The Mosaic kernels on the direct path."""

import jax
import pytest
import torch

import q7x2_jax
import torch_bridge
from pallas_kernels.runtime.launch import Kernel, LeafKind
from q7x2_jax._core.dispatch import warn_once
from tests.support import assert_close, with_gradients
from tests.support.rule import rule_inputs
from torch_bridge import to_jax, to_torch
from torch_bridge._core import execution as _execution
from torch_bridge._direct import compilation, mosaic_compiler
from torch_bridge._direct.mosaic_compiler import Source

OPTIONS = {"output_final_state": True, "normalize_qk": True}


def tensors(length=2500, seed=0):
    arrays = rule_inputs(1, length, (2, 6), dtype="bfloat16", offsets=[1, 3, length], seed=seed)
    return {name: to_torch(x).clone() for name, x in jax.device_put(arrays).items()}


def both_passes(inputs, **options):
    floats = {
        n: x.detach().requires_grad_() for n, x in sorted(inputs.items()) if x.is_floating_point()
    }
    results = torch_bridge.chunk_gated_delta_rule(**inputs | floats, **OPTIONS, **options)
    cotangents = inputs["v"], inputs["initial_state"]
    return [*results, *torch.autograd.grad(results, list(floats.values()), cotangents)]


def misaligned(x):
    """As little aligned as a tensor can be without being copied."""
    skipped = 16 // x.itemsize
    return x.new_empty(x.numel() + skipped)[skipped:].view(x.shape).copy_(x)


@pytest.mark.hopper
def test_the_default_gives_the_bits_of_jax_in_any_memory_and_in_a_graph():
    inputs = tensors()
    arrays = {name: to_jax(x) for name, x in inputs.items()}
    cotangents = [arrays["v"], arrays["initial_state"]]
    rule = q7x2_jax.chunk_gated_delta_rule
    found = with_gradients(rule, arrays, cotangents, implementation="mosaic", **OPTIONS)
    wanted = list(map(to_torch, jax.tree.leaves(found)))
    assert all(map(torch.equal, both_passes(inputs), wanted))
    assert all(map(torch.equal, both_passes(jax.tree.map(misaligned, inputs)), wanted))

    captured, graph = tensors(seed=1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = both_passes(captured)
    both_passes(tensors(seed=2))  # The graph has its own copy of the arguments.
    for name, x in inputs.items():
        captured[name].copy_(x)
    graph.replay()
    assert all(map(torch.equal, replayed, wanted))

    for length in (4, 64, 777, 9000):
        inputs = tensors(length)
        pairs = zip(both_passes(inputs), both_passes(inputs, implementation="triton"), strict=True)
        for got, triton in pairs:
            assert_close(got, triton, 2e-2)


@pytest.mark.hopper
def test_the_triton_kernels_stand_in_when_the_compiler_fails(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no room")

    inputs = tensors(70)
    monkeypatch.setattr(compilation, "compile_kernel", fail)
    with pytest.warns(q7x2_jax.FallbackWarning, match="Triton ones: no room"):
        found = torch_bridge.chunk_gated_delta_rule(**inputs, scale=0.123)[0]
    wanted = torch_bridge.chunk_gated_delta_rule(**inputs, scale=0.123, implementation="triton")[0]
    assert torch.equal(found, wanted)
    _execution._route.cache_clear()
    warn_once.cache_clear()


def test_code_persists_on_disk_and_a_damaged_file_is_replaced(monkeypatch, tmp_path):
    compiled = []

    def compile_(source, *_):
        compiled.append(source.kernel.leaves[0])
        launch = "[7, [[0, [2, null], [8, 1], [1, 64], 128]]]"
        return launch + "\n.entry k(.param .u64 a, .param .b8 b[128]) {}"

    def image(setting):
        kernel = Kernel(image, None, (setting, LeafKind.SIZE), warps=4, stages=1, mosaic=True)
        return mosaic_compiler.compile_kernel(Source(kernel, (), ()), 0, lower_here=True)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(mosaic_compiler, "_compile", compile_)
    monkeypatch.setattr(mosaic_compiler, "_MOST_FILES", 2)
    first = image(b"1")
    assert (image(b"1"), compiled) == (first, [b"1"])
    assert first[2:] == (128, 7, ((0, (2, None), (8, 1), (1, 64), 128),))
    (file,) = tmp_path.rglob("*.ptx")
    file.write_text(file.read_text()[:-3])
    assert (image(b"1"), compiled) == (first, [b"1", b"1"])
    monkeypatch.setattr(mosaic_compiler, "source_hash", lambda _: "another release")
    for setting in (b"1", b"2"):
        image(setting)
    assert compiled[2:] == [b"1", b"2"]
    assert len(list(tmp_path.rglob("*.ptx"))) == 2
