"""The ops that treat each token by itself, in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.delta_rule.settings import NORM_EPSILON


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


def gated_norm(
    x: Array, z: Array, weight: Array | None, *, eps: float, activation: str
) -> tuple[Array]:
    y = x.astype(jnp.float32)
    y *= lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + eps)
    if weight is not None:
        y *= weight.astype(jnp.float32)
    gate = jax.nn.silu if activation == "silu" else jax.nn.sigmoid
    return ((y * gate(z.astype(jnp.float32))).astype(x.dtype),)


def padding_mask(x: Array, mask: Array) -> tuple[Array]:
    return (jnp.where(mask[:, mask.shape[1] - x.shape[1] :, None].astype(bool), x, 0),)
