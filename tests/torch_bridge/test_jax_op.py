import jax
import jax.numpy as jnp
import pytest
import torch

from tests.support import assert_close
from tests.support.samples import results_and_gradients
from torch_bridge import jax_op


@jax_op("tests::lookup")
def lookup(table, rows, bias=None, *, power: float = 2.0, axes=(0,), label: str | None = None):
    picked = jnp.concatenate([table, -table])[rows] * table.shape[-1] ** -0.5
    picked = jnp.abs(picked) ** power + (0 if bias is None else bias)
    return picked, jnp.argmax(picked, axis=1), None, picked.sum(axes)


def in_torch(table, rows, bias=None, *, power=2.0, axes=(0,)):
    picked = (torch.cat([table, -table])[rows] * table.shape[-1] ** -0.5).abs() ** power
    picked = picked + (0 if bias is None else bias)
    return picked, picked.argmax(1), None, picked.sum(axes)


def floats_of(function):
    return lambda *args, **kwargs: function(*args, **kwargs)[::3]


def inputs(device, rows=5):
    torch.manual_seed(0)
    table, bias = (
        torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, 3), (3,))
    )
    return table, torch.arange(1, 2 * rows, 2, device=device), bias


@pytest.mark.parametrize(("count", "options"), [(2, {}), (3, {"power": 3.0, "axes": (0, 1)})])
def test_several_outputs_optional_inputs_and_options(device, count, options):
    args = inputs(device)[:count]
    _, best, nothing, _ = torch.ops.tests.lookup(*args, **options)
    assert nothing is None
    assert best.tolist() == in_torch(*args, **options)[1].tolist()
    got, wanted = (results_and_gradients(floats_of(f), args, options) for f in (lookup, in_torch))
    for x, y in zip(got, wanted, strict=True):
        assert_close(x, y, 1e-5)


def test_opcheck(device):
    torch.library.opcheck(torch.ops.tests.lookup.default, inputs(device), {"label": "x"})


def test_one_compilation_serves_other_lengths():
    compiled = torch.compile(floats_of(lookup), fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*inputs("cpu", 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(*inputs("cpu", 7))[0], in_torch(*inputs("cpu", 7))[0], 1e-5)


def test_sizes_that_are_computed_from_symbolic_ones():
    @jax_op("tests::doubled")
    def doubled(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.concatenate([x + y, x])[1:]

    compiled = torch.compile(
        lambda x, y: doubled(x, y) + 1, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for size in (4, 9):
        assert compiled(torch.ones(size), torch.ones(size)).shape == (2 * size - 1,)


def test_results_never_share_memory_with_inputs_or_each_other(device):
    @jax_op("tests::twice")
    def twice(x):
        return x, x

    x = torch.zeros(64, device=device)
    assert len({tensor.data_ptr() for tensor in (x, *twice(x))}) == 3


def test_defining_an_op_again_replaces_it():
    for step in (1, 2):
        jax_op("tests::again")(lambda x, *, step=step: x + step)
        assert torch.ops.tests.again(torch.zeros(1)).item() == step


def test_a_nested_result_is_refused():
    with pytest.raises(TypeError, match="a flat tuple of arrays"):
        jax_op("tests::nested")(lambda x: {"y": x})(torch.zeros(1))


def test_values_that_jax_cannot_hold():
    table, rows, _ = inputs("cpu")
    with pytest.raises(TypeError, match=r"table is torch\.float64"):
        lookup(table.double(), rows)
    with pytest.raises(ValueError, match="rows holds 4294967297"):
        lookup(table, rows + 2**32)


@pytest.mark.parametrize(
    ("name", "function", "error", "message"),
    [
        ("plain", lambda x: x, ValueError, "a name such as"),
        ("q7x2::mine", lambda x: x, ValueError, "namespace q7x2 is taken"),
        ("tests::bad", lambda *xs: xs, TypeError, "fixed signature"),
        ("tests::bad", lambda x, *, mode: x, TypeError, "mode is a static option"),
        ("tests::bad", lambda x, axis=0: x, TypeError, "axis is an array"),
    ],
)
def test_what_cannot_be_an_op(name, function, error, message):
    with pytest.raises(error, match=message):
        jax_op(name)(function)
