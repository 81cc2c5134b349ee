"""The gates in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.delta_rule.common.numerics import NORM_EPSILON


def l2_normalize(x: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + NORM_EPSILON)


def gating(
    q: Array | None,
    k: Array | None,
    b: Array,
    a: Array,
    a_log: Array,
    dt_bias: Array,
    *,
    beta_scale: float,
    beta_dtype: Any,
) -> tuple[Array | None, ...]:
    def unit(x: Array) -> Array:
        wide = l2_normalize(x.astype(jnp.float32))
        return jnp.repeat(wide, b.shape[2] // x.shape[2], axis=2).astype(x.dtype)

    b, a, a_log, dt_bias = (x.astype(jnp.float32) for x in (b, a, a_log, dt_bias))
    beta = (beta_scale * jax.nn.sigmoid(b)).astype(beta_dtype)
    g = -jnp.exp(a_log) * jax.nn.softplus(a + dt_bias)
    return *(None if x is None else unit(x) for x in (q, k)), beta, g
