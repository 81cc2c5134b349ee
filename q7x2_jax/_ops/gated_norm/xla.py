"""The gated RMS norm in plain JAX."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def gated_norm(
    x: Array, z: Array, weight: Array | None, *, eps: float, activation: str
) -> tuple[Array]:
    y = x.astype(jnp.float32)
    y *= lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + eps)
    if weight is not None:
        y *= weight.astype(jnp.float32)
    gate = jax.nn.silu if activation == "silu" else jax.nn.sigmoid
    return ((y * gate(z.astype(jnp.float32))).astype(x.dtype),)
