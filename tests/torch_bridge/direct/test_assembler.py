"""CUDA 12's assembler never gets Hopper's products, some of which it miscompiles."""

import re

import jax
import jax.numpy as jnp
import pytest
import torch

import q7x2_jax
import torch_bridge
from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.tiles import Span, load, store
from pallas_kernels.runtime.lowering.kernel import triton_module
from q7x2_jax._core.dispatch import warn_once
from tests.support import assert_close, exact_with_gradients, tolerance
from tests.support.rule import rule_inputs
from torch_bridge import to_torch
from torch_bridge._core import execution as _execution
from torch_bridge._direct import compilation
from torch_bridge._direct.triton_compiler import compile_ir

pytest.importorskip("triton")

TILE = Span(0, 64), Span(0, 64)


def image(function, **options):
    def kernel(inputs, outputs, _):
        store(*outputs, *TILE, value=function(load(*inputs, *TILE)))

    arrays = [jax.ShapeDtypeStruct((64, 64), jnp.float32)]
    text = triton_module("kernel", kernel, arrays, arrays)
    return compile_ir(text, name="kernel", warps=4, stages=1, **options).image


def square(x):
    return Matmul.BF16(x, x)


@pytest.mark.parametrize(("function", "capability"), [(jnp.negative, 90), (square, 80)])
def test_other_kernels_are_assembled_at_once(function, capability):
    assert image(function, capability=capability, old_driver=False).startswith(b"\x7fELF")


@pytest.mark.parametrize(("function", "capability"), [(jnp.negative, 90), (square, 80)])
def test_an_old_driver_gets_nothing_from_cuda_13(function, capability):
    found = image(function, capability=capability, old_driver=True)
    # Byte 8 is the ELF's ABI version, which CUDA 13 raised to 8.
    assert found[8] == 7 if found.startswith(b"\x7fELF") else b".version 8." in found


@pytest.mark.parametrize("old_driver", [False, True])
def test_a_product_on_hopper(old_driver):
    found = image(square, capability=90, old_driver=old_driver)
    if found.startswith(b"\x7fELF"):
        assert int(re.search(rb"release (\d+)\.", found)[1]) >= 13
    else:
        assert (b"wgmma." in found, b"mma.sync" in found) == (not old_driver, old_driver)


def assert_right_on_a_full_card(dtype, sizes, implementation):
    """The faults come and go with the load, so each of many rows repeats one problem."""
    arrays = rule_inputs(1, 150, (2, 4), sizes, dtype)
    options = {"normalize_qk": True}
    (out,), gradients = exact_with_gradients(
        q7x2_jax.reference.chunk_gated_delta_rule, arrays, [arrays["v"]], **options
    )
    tensors = {
        name: torch.cat([to_torch(jnp.asarray(x))] * 256).requires_grad_()
        for name, x in arrays.items()
    }
    got, _ = torch_bridge.chunk_gated_delta_rule(
        **tensors, **options, implementation=implementation
    )
    got.backward(tensors["v"].detach())
    bounds = tolerance(dtype, rule=True)
    checks = [(got, out, bounds.outputs)] + [
        (x.grad, gradients[name], bounds.gate_gradients if x.ndim == 3 else bounds.gradients)
        for name, x in tensors.items()
    ]
    for rows, wanted, bound in checks:
        assert (rows == rows[:1]).all()
        assert_close(rows[:1], wanted, bound)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("sizes", [(32, 128), (64, 64), (128, 16)], ids=str)
def test_narrow_heads(dtype, sizes):
    assert_right_on_a_full_card(dtype, sizes, "triton")


@pytest.mark.gpu
def test_whole_chunks_in_float32():
    assert_right_on_a_full_card("float32", (128, 128), "triton")


@pytest.fixture
def old_driver(monkeypatch):
    def forget():
        for cached in (compilation.compilation_of, warn_once, _execution._route):
            cached.cache_clear()

    monkeypatch.setattr(compilation, "is_old", lambda: True)
    forget()
    yield
    forget()


@pytest.mark.hopper
def test_an_old_driver(old_driver):
    with pytest.warns(q7x2_jax.FallbackWarning, match="driver for CUDA 13"):
        assert_right_on_a_full_card("float16", (128, 128), None)
    assert_right_on_a_full_card("float32", (128, 128), None)
