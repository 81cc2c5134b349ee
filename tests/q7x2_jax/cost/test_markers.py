"""The markers are identities, and an estimate follows them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from q7x2_jax.cost import estimate
from q7x2_jax.markers import (
    copy_region,
    mark_region_begin,
    mark_region_end,
    record,
    wait_and_bind,
)
from tests.support.devices import names, timeline, write_profile

# Powers of small integers are exact, in whatever order a compiler adds them.
X, W = np.arange(32, dtype=np.float32).reshape(4, 8), np.eye(8, dtype=np.float32)


def marked(x):
    y = mark_region_end(mark_region_begin(x, 0) ** 3, 0)
    return wait_and_bind(copy_region(y, 0), 1, [record(y, 0)]) * x


def plain(x):
    return x**3 * x


def summed(f):
    return jax.grad(lambda x: f(x).sum())


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.jit,
        summed,
        lambda f: jax.jit(summed(summed(jax.checkpoint(f)))),
        lambda f: jax.vmap(f, 1),
        lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
        lambda f: summed(lambda x: lax.map(f, x)),
    ],
)
def test_values_and_gradients_are_unchanged(transform):
    np.testing.assert_array_equal(transform(marked)(X), transform(plain)(X))


def test_nothing_is_copied_or_compiled():
    x = jnp.asarray(X)
    for marker in (mark_region_begin, mark_region_end, copy_region):
        assert marker(x, 0) is x
    assert wait_and_bind(x, 1, [record(x, 0)]) is x

    def opcodes(f):
        lines = jax.jit(f).lower(x).compile().as_text().splitlines()
        return [line.split("(")[0].split()[-1] for line in lines if " = " in line]

    assert opcodes(marked) == opcodes(plain)


def test_three_beside_five_and_then_two_total_seven(tmp_path):
    def fn(a, b, c):
        a, b = jnp.sin(wait_and_bind(a, 1, [])), jnp.cos(wait_and_bind(b, 2, []))
        return jnp.tanh(wait_and_bind(c, 0, [record(a, 1), record(b, 2)]))

    arrays = [np.ones(1000 * us, np.float32) for us in (3, 5, 2)]
    report = estimate(jax.jit(fn), *arrays, device=write_profile(tmp_path))
    assert timeline(report) == [("sin", 1, 0, 3), ("cos", 2, 0, 5), ("tanh", 0, 5, 2)]
    assert report.total_us == 7


def test_only_the_next_real_op_is_bound_and_it_waits_for_its_inputs(tmp_path):
    def fn(x):
        bound = mark_region_begin(wait_and_bind(-x, 3, []), 0).reshape(10, 100)
        return mark_region_end(jnp.exp(jnp.sin(bound)), 0), jnp.cos(bound)

    report = estimate(fn, np.ones(1000, np.float32), device=write_profile(tmp_path))
    wanted = [("neg", 0, 0, 1), ("sin", 3, 1, 1), ("exp", 0, 2, 1), ("cos", 0, 3, 1)]
    assert timeline(report) == wanted


def with_a_side_stream(x, w):
    side = wait_and_bind(x, 1, []) @ w
    return x + jnp.tanh(x @ w) * wait_and_bind(side, 0, [record(side, 1)])


@pytest.mark.parametrize(
    "layer",
    [
        with_a_side_stream,
        lambda x, w: jnp.tanh(jnp.sin(x) @ w),  # Neighbouring layers fuse.
        lambda x, w: lax.scan(lambda x, _: (x @ w, None), x, length=1000)[0],
    ],
)
def test_one_layer_and_39_copies_cost_what_40_layers_do(layer):
    def whole(x, w):
        for _ in range(40):
            x = layer(x, w)
        return -x

    def copied(x, w):
        x = mark_region_end(layer(mark_region_begin(x, 7), w), 7)
        for _ in range(39):
            x = copy_region(x, 7)
        return -x

    assert estimate(copied, X, W).events == estimate(whole, X, W).events
    assert len(estimate(copied, X, W).events) >= 40


def test_copies_keep_a_layers_side_results():
    def fn(x, w):
        x = mark_region_begin(x, 0)
        cache = jnp.sin(x)
        return copy_region(mark_region_end(x @ w, 0), 0), cache

    assert names(estimate(fn, X, W)) == ["sin", "matmul"] * 2


@pytest.mark.parametrize("length", [3, 1000])
def test_regions_and_copies_in_a_scan(length):
    def fn(x, w):
        layer = lambda x, _: (mark_region_end(mark_region_begin(x, 0) @ w, 0), None)  # noqa: E731
        x = copy_region(lax.scan(layer, x, length=length)[0], 0)
        return lax.scan(lambda x, _: (copy_region(x, 0), None), x, length=length)[0]

    assert estimate(fn, X, W).flops == (2 * length + 1) * 2 * 4 * 8 * 8


MARKERS = {"(": mark_region_begin, ")": mark_region_end, "*": copy_region}


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ("(0 (1 )1 )0", "cannot be nested"),
        ("(0 )0 (0 )0", "reuses an id"),
        (")0", r"has no mark_region_begin\(0\)"),
        ("(0 )1", r"has no mark_region_begin\(1\)"),
        ("(0", r"has no mark_region_end\(0\)"),
        ("(0 *0 )0", "comes before"),
        ("*0 (0 )0", "comes before"),
    ],
)
def test_misuse_raises(calls, message):
    def fn(x):
        for kind, number in calls.split():
            x = MARKERS[kind](-x, int(number))
        return x

    with pytest.raises(ValueError, match=message):
        estimate(jax.jit(fn), X)


WRAPPERS = [lambda f: f, jax.jit, jax.checkpoint]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("argument", [0, 1])
def test_a_gradient_ignores_regions_and_runs_on_stream_0(wrap, argument):
    def loss(x, w):
        x = wait_and_bind(mark_region_begin(x, 0), 1, [])
        return mark_region_end(jnp.tanh(x @ w), 0).sum()

    report = estimate(jax.value_and_grad(wrap(loss), argument), X, W)
    first, *rest = report.events
    assert (first.name, first.stream) == ("matmul", 1)
    assert {x.stream for x in rest} == {0}
    assert "matmul" in [x.name for x in rest]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_gradient_refuses_a_copy(wrap):
    def layers(w):
        return copy_region(mark_region_end(mark_region_begin(X, 0) @ w, 0), 0)

    with pytest.raises(ValueError, match="under a gradient"):
        estimate(summed(wrap(layers)), W)


@pytest.mark.parametrize(
    "derivative",
    [lambda f: lambda x: jax.jvp(f, (x,), (x,)), lambda f: lambda x: jax.linearize(f, x)[1](x)],
    ids=["jvp", "linearize"],
)
def test_forward_mode_ignores_regions_and_refuses_a_copy(derivative):
    def layer(x):
        return jnp.tanh(x @ W)

    def region(x):
        return mark_region_end(layer(mark_region_begin(x, 0)), 0)

    assert estimate(derivative(region), X).events == estimate(derivative(layer), X).events
    with pytest.raises(ValueError, match="under a gradient"):
        estimate(derivative(lambda x: copy_region(region(x), 0)), X)


def test_bad_arguments():
    with pytest.raises(TypeError, match="id must be a Python int"):
        mark_region_begin(X, "layer")
    with pytest.raises(ValueError, match="stream_id must not be negative"):
        record(X, -1)
    with pytest.raises(TypeError, match="deps must be a list"):
        wait_and_bind(X, 1, record(X, 0))
