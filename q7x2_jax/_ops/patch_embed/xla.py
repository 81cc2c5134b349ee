"""Patch embedding in plain JAX."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import tf32


def forward(x: Array, weight: Array, bias: Array | None, *, precision: str) -> tuple[Array]:
    """Takes `x: [groups, images, C, T, H, W]` and `weight: [E, C, pt, ph, pw]`."""
    leading, patch = x.shape[:3], weight.shape[2:]
    pairs = [(size // part, part) for size, part in zip(x.shape[3:], patch, strict=True)]
    whole = x[..., *(slice(count * part) for count, part in pairs)]
    patches = whole.reshape(*leading, *(size for pair in pairs for size in pair))
    depth = math.prod(weight.shape[1:])
    patches = patches.transpose(0, 1, 3, 5, 7, 2, 4, 6, 8).reshape(
        *leading[:2], math.prod(count for count, _ in pairs), depth
    )
    operands = patches.astype(jnp.float32), weight.reshape(len(weight), depth).astype(jnp.float32)
    y = _rounded_product(*operands) if precision == "tf32" else _product(*operands)
    return ((y if bias is None else y + bias.astype(jnp.float32)).astype(x.dtype),)


def _product(a: Array, b: Array, precision: lax.Precision = lax.Precision.HIGHEST) -> Array:
    return jnp.einsum("gipk,ek->gipe", a, b, precision=precision)


@jax.custom_jvp
def _rounded_product(a: Array, b: Array) -> Array:
    # On a GPU this precision is TF32, which leaves rounded operands as they are.
    return _product(tf32.operand(a), tf32.operand(b), lax.Precision.HIGH)


@_rounded_product.defjvp
def _rounded_product_jvp(
    operands: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (a, b), (da, db) = operands, tangents
    return _rounded_product(a, b), _product(da, tf32.operand(b)) + _product(tf32.operand(a), db)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_tf32(x: Array, ties: str) -> Array:
    return tf32.nearest(x, ties)


@round_tf32.defjvp
def _straight_through(ties: str, x: tuple[Array], dx: tuple[Array]) -> tuple[Array, Array]:
    return round_tf32(x[0], ties), dx[0]
