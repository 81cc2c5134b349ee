"""The gated RMS norm's definition."""

import jax
import jax.numpy as jnp
from jax import Array

from q7x2_jax._ops.common.reference import wide_dtype


def gated_rmsnorm(
    x: Array, z: Array, weight: Array | None = None, *, eps: float = 1e-6, activation: str = "silu"
) -> Array:
    """`weight · x·rsqrt(mean(x²) + eps) · activation(z)`."""
    wide = wide_dtype(x)
    rms = jnp.sqrt(jnp.mean(jnp.square(x.astype(wide)), axis=-1, keepdims=True) + eps)
    gate = {"silu": jax.nn.silu, "sigmoid": jax.nn.sigmoid}[activation](z.astype(wide))
    return (x / rms * gate * (1 if weight is None else weight)).astype(x.dtype)
