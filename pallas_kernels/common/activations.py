"""Elementwise functions of float32 tiles, with their derivatives."""

import math

import jax.numpy as jnp
from jax import Array


def sigmoid(x: Array) -> Array:
    return 1 / (1 + jnp.exp2(x * -math.log2(math.e)))  # exp2 is one instruction; exp is several.


def softplus(x: Array) -> Array:
    return jnp.maximum(x, 0.0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


def activate(name: str | None, x: Array) -> tuple[Array, Array]:
    """`"silu"`, `"sigmoid"` or None at x, and its slope there."""
    if name is None:
        return x, jnp.ones_like(x)
    s = sigmoid(x)
    return (s, s * (1 - s)) if name == "sigmoid" else (x * s, s * (1 + x * (1 - s)))
