"""What the blocks share."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2_jax._blocks.adapted import Adapted, plain, updated
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.sharding import vary_alike
from q7x2_jax._ops.products.row import are_few_rows, multiply_rows

Arrays = Mapping[str, Array]


class Axis(NamedTuple):
    """An axis of a weight that a mesh may cut. `role` is a key of a model's `sharding`."""

    size: int
    role: str


Shape = tuple[int | Axis, ...]


def sizes(shape: Shape) -> tuple[int, ...]:
    return tuple(x.size if isinstance(x, Axis) else x for x in shape)


def rms_norm(x: Array, weight: Array, eps: float, offset: float = 1.0) -> Array:
    """Scales by `offset + weight`, in float32."""
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * (offset + weight.astype(jnp.float32))).astype(x.dtype)


def with_norm(x: Array, norm: Callable[[Array], Array]) -> tuple[Array, Array]:
    """x and its norm. XLA's kernels for a single row are slow, so that is taken twice."""
    if x.size != x.shape[-1]:
        return x, norm(x)
    twice = _barrier(jnp.broadcast_to(x, (2, *x.shape)))
    return twice[0], norm(twice)[0]


def project(
    formula: str, x: Array, kernel: Array, implementation: Implementation | None = None
) -> Array:
    """An einsum over x's last axes, and the kernel's first ones or its last."""
    return project_each(formula, x, [kernel], implementation)[0]


def project_each(
    formula: str,
    x: Array,
    kernels: Sequence[Array],
    implementation: Implementation | None = None,
    einsum: Callable[..., Array] = jnp.einsum,
) -> list[Array]:
    if any(isinstance(w, Adapted) for w in kernels):
        products = project_each(formula, x, [plain(w) for w in kernels], implementation, einsum)
        return updated(products, x, kernels)
    left, right, _ = re.split(",|->", formula)
    summed, transposed = len(set(left) & set(right)), right[0] not in left
    depth = math.prod(x.shape[-summed:])
    if are_few_rows(x, depth, kernels, transposed):
        matrices = [w if transposed else w.reshape(depth, -1) for w in kernels]
        rows = multiply_rows(x.reshape(1, -1, depth), matrices, transposed, implementation)
        shapes = (w.shape[:1] if transposed else w.shape[summed:] for w in kernels)
        return [y.reshape(x.shape[:-summed] + own) for y, own in zip(rows, shapes, strict=True)]
    pairs = [(x, w.astype(x.dtype)) for w in kernels]
    return [einsum(formula, *pair) for pair in (map(_apart, pairs) if len(pairs) > 1 else pairs)]


def _apart(operands: tuple[Array, Array]) -> tuple[Array, Array]:
    """Keeps XLA from merging the matmuls of one x, for which it would copy their weights.

    The gradients pass no barrier, so that their matmuls can add up x's in place.
    """
    return _barrier(vary_alike(*operands))


@jax.custom_jvp
def _barrier(arrays: Any) -> Any:
    return lax.optimization_barrier(arrays)


@partial(_barrier.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> Any:
    return _barrier(*primals), *tangents


def rows_at(table: Array, indices: Array) -> Array:
    """`table[indices]`, for indices that are known to be in range."""
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def padded(x: Array, multiple: int, fill: int = 0) -> Array:
    """`[B, T, ...]` with T rounded up to a multiple."""
    widths = [(0, 0), (0, -x.shape[1] % multiple), *[(0, 0)] * (x.ndim - 2)]
    return jnp.pad(x, widths, constant_values=fill)


def in_blocks(x: Array, size: int, fill: int = 0) -> Array:
    """`[B, T, ...]` as `[blocks, B, size, ...]`, for a scan."""
    return padded(x, size, fill).reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)
