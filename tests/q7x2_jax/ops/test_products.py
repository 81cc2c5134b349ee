"""The private products: a few rows times several matrices, and each row times its expert's."""

from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from q7x2_jax._ops.products.experts import expert_products
from q7x2_jax._ops.products.row import multiply_rows
from tests.support import assert_close, normal, tolerance

every_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def exact(x):
    return np.asarray(x, np.float64)


@every_dtype
@pytest.mark.parametrize(("transposed", "rows"), [(False, 1), (False, 70), (True, 1)])
@pytest.mark.parametrize("depth", [5, 2290])
def test_few_rows(implementation, dtype, transposed, rows, depth):
    rng = np.random.default_rng(0)
    x = jnp.asarray(normal(rng, 1, rows, depth), dtype)
    matrices = [jnp.asarray(normal(rng, depth, width), dtype) for width in (40, 1, 128)]
    matrices[0] = matrices[0].astype("float32")  # As with parameters in float32.
    multiply = partial(multiply_rows, transposed=transposed, implementation=implementation)
    with jax.default_matmul_precision("highest"):
        got = jax.jit(multiply)(x, [w.T if transposed else w for w in matrices])
    assert {y.dtype for y in got} == {x.dtype}
    wanted = exact(x) @ exact(jnp.concatenate(matrices, axis=1))
    assert_close(jnp.concatenate(got, axis=2), wanted, tolerance(dtype).outputs)


@every_dtype
@pytest.mark.parametrize(
    "offsets", [[0, 0, 1, 150, 150, 200], [0, 200, 200, 200, 200, 200], [7, 9, 30, 31, 90, 170]]
)
def test_experts(implementation, dtype, offsets):
    rng = np.random.default_rng(0)
    shapes = (1, 200, 72), (5, 72, 136), (1, 200, 136)
    x, weight, dy = (jnp.asarray(normal(rng, *shape), dtype) for shape in shapes)

    @jax.jit
    def run(x, weight, offsets, dy):
        multiply = partial(expert_products, offsets=offsets, implementation=implementation)
        y, pull_back = jax.vjp(lambda x, weight: multiply(x, weight[None]), x, weight)
        return y, *pull_back(dy)

    with jax.default_matmul_precision("highest"):
        got = run(x, weight, np.int32([offsets]), dy)
    x, weight, dy = map(exact, (x, weight, dy))
    y, dx, d_weight = map(np.zeros_like, (dy, x, weight))
    for expert, (start, stop) in enumerate(pairwise(offsets)):
        y[0, start:stop] = x[0, start:stop] @ weight[expert]
        dx[0, start:stop] = dy[0, start:stop] @ weight[expert].T
        d_weight[expert] = x[0, start:stop].T @ dy[0, start:stop]
    for ours, wanted in zip(got, (y, dx, d_weight), strict=True):
        assert_close(ours, wanted, tolerance(dtype).outputs)
