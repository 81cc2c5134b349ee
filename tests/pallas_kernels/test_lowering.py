"""The lowering to Triton IR, beyond what the ops' tests show. Only a GPU runs what it writes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_kernels.common.tiles import Span, load, store
from pallas_kernels.runtime.launch import Output, launch
from pallas_kernels.runtime.lowering import xla
from pallas_kernels.runtime.lowering.kernel import triton_module
from torch_bridge._direct.triton_compiler import compile_ir

TILE = Span(0, 16), Span(0, 16)
X = np.float32(np.random.default_rng(0).integers(-8, 9, (16, 16)))


def count(x):
    return jnp.sum(x > 7, dtype=jnp.int32)


def while_below(start, end, shrink):
    """Gives the counter, which a `fori_loop` would not."""
    return lax.while_loop(
        lambda state: state[0] < state[1],
        lambda state: (state[0] + 1, state[1] - shrink if shrink else state[1]),
        (start, end),
    )[0]


FUNCTIONS = {
    "to integers": lambda x: (x * 0.75).astype(jnp.int32) % 3 + x.astype(bool),
    "between halves": lambda x: (x * 1.01).astype(jnp.float16).astype(jnp.bfloat16),
    "constants": lambda x: jnp.where(x > 0, -jnp.inf, x.astype(jnp.bfloat16) * -0.5),
    "bits": lambda x: ~(x.astype(jnp.int32) << 3) >> 1 ^ ~(x < 0),
    "ordered bools": lambda x: jnp.maximum(x > 0, x.T > 0) ^ ((x > 2) < (x.T > 2)) ^ (x > 7).min(0),
    "a reshape by columns": lambda x: x.reshape(8, 32, order="F").reshape(16, 16),
    "reductions": lambda x: x.sum() + x.max(0) - x.min(1)[:, None],
    "a scan from the end": lambda x: lax.cumsum(x, 1, reverse=True),
    "a product of first axes": lambda x: lax.dot_general(x, x + 1, (((0,), (0,)), ((), ()))),
    "a loop that ignores its counter": lambda x: lax.fori_loop(2, 5, lambda _, y: y * 2, x),
    "a float that goes up by one": lambda x: x + lax.fori_loop(0, 3, lambda _, y: y + 1, x.max()),
    "a loop with a traced end": lambda x: lax.fori_loop(3, count(x), lambda i, y: y + i, x),
    "a counter that reaches its end": lambda x: x + while_below(jnp.int32(2), count(x), 0),
    "a counter that starts past it": lambda x: x + while_below(jnp.int32(999), count(x), 0),
    "an end that moves": lambda x: x + while_below(jnp.int32(0), count(x), 2),
    "branches": lambda x: lax.cond(count(x) > 3, jnp.negative, jnp.abs, x),
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def apply(function, x_ref, y_ref):
    store(y_ref, *TILE, value=function(load(x_ref, *TILE)))


def lowered(function, rows=16):
    arrays = [jax.ShapeDtypeStruct((rows, 16), jnp.float32)]
    return triton_module("apply", lambda x, y, _: apply(function, *x, *y), arrays, arrays)


@each_function
def test_a_kernel_computes_what_jax_does(function):
    run = jax.jit(lambda x: launch(apply, function, x, Output.like(x), programs=1)[-1])
    np.testing.assert_array_equal(run(X), function(jnp.asarray(X)).astype(jnp.float32))


@each_function
def test_triton_compiles_it(function):
    pytest.importorskip("triton")
    binary = compile_ir(lowered(function), name="apply", capability=80, warps=4, stages=1)
    assert binary.image.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("name", "loop"),
    [
        ("a loop that ignores its counter", "scf.for"),
        ("a loop with a traced end", "scf.for"),
        ("an end that moves", "scf.while"),
    ],
)
def test_counted_loops_take_the_form_that_triton_pipelines(name, loop):
    text = lowered(FUNCTIONS[name])
    assert [x for x in ("scf.for", "scf.while") if x in text] == [loop]


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (lax.max, "maxui"),
        (lax.min, "minui"),
        (lax.lt, "cmpi ult"),
        (lax.le, "cmpi ule"),
        (lax.gt, "cmpi ugt"),
        (lax.ge, "cmpi uge"),
    ],
)
def test_true_is_more_than_false(function, operation):
    assert f"arith.{operation}" in lowered(lambda x: function(x > 0, x > 1))


def test_a_reshape_keeps_its_order_of_axes():
    assert "tt.trans" in lowered(lambda x: lax.reshape(x, (16, 16), dimensions=(1, 0)))


@pytest.mark.parametrize(("rows", "is_wide"), [(2**26, False), (2**26 + 1, True)])
def test_only_an_array_past_four_gibibytes_is_indexed_with_64_bits(rows, is_wide):
    assert ("i64" in lowered(jnp.negative, rows)) == is_wide


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (jnp.sin, "the primitive sin"),
        (lambda x: x.astype(jnp.int8), "cannot hold int8"),
        (lambda x: jnp.exp(x.astype(jnp.float16)), "exp only for float32"),
        (lambda x: jnp.concatenate(jnp.split(x, 2)), "split only a last axis"),
        (lambda x: lax.scan(lambda total, row: (total + row, None), x, x)[0], "scan over an array"),
        (lambda x: lax.scan(lambda y, _: (y + y, y), x, length=2)[1].sum(0), "scan in this way"),
        (lambda x: x + jnp.tensordot(x, x), "only matrices"),
        (lambda x: jnp.dot(x, x, precision="F32_F32_F32"), "no named algorithm"),
        (lambda x: lax.select_n(x.astype(jnp.int32), x, -x), "selects only by a bool"),
        (lambda x: lax.select_n(x.astype(jnp.int32), x, -x, x), "selects only by a bool"),
    ],
)
def test_what_is_not_covered_is_named(function, cause):
    with pytest.raises(NotImplementedError, match=cause):
        lowered(function)


def test_a_tile_of_another_size_is_refused():
    with pytest.raises(ValueError, match=r"powers of two, got \[3\]"):
        lowered(lambda x: x + jnp.arange(3).sum())


@pytest.mark.gpu
def test_whether_xla_compiles_triton_is_found_out(monkeypatch):
    with jax.set_mesh(jax.make_mesh((2,), ("a",), devices=jax.devices("cpu")[:2])):
        assert xla.compiles_a_kernel(jax.devices()[0])
    monkeypatch.setattr(xla, "TARGET", "another_compiler")
    assert not xla.compiles_a_kernel(jax.devices()[0])
