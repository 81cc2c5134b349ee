"""The ops that treat each token by itself."""

import jax
import jax.numpy as jnp
from jax import Array

from q7x2_jax.reference._common import l2_normalize, nan_factor, wide_dtype


def fused_gdn_gating(
    q: Array, k: Array, *, b: Array, a: Array, a_log: Array, dt_bias: Array
) -> tuple[Array, Array, Array, Array]:
    """Unit q and k for each value head, `sigmoid(b)` and `−exp(a_log)·softplus(a + dt_bias)`."""
    wide, group = wide_dtype(q), b.shape[2] // q.shape[2]
    q, k = (jnp.repeat(l2_normalize(x.astype(wide)), group, axis=2).astype(x.dtype) for x in (q, k))
    g = -jnp.exp(a_log.astype(wide)) * jax.nn.softplus(a.astype(wide) + dt_bias)
    return q, k, jax.nn.sigmoid(b.astype(wide)).astype(b.dtype), g


def gated_rmsnorm(
    x: Array, z: Array, weight: Array | None = None, *, eps: float = 1e-6, activation: str = "silu"
) -> Array:
    """`weight · x·rsqrt(mean(x²) + eps) · activation(z)`."""
    wide = wide_dtype(x)
    rms = jnp.sqrt(jnp.mean(jnp.square(x.astype(wide)), axis=-1, keepdims=True) + eps)
    gate = {"silu": jax.nn.silu, "sigmoid": jax.nn.sigmoid}[activation](z.astype(wide))
    return (x / rms * gate * (1 if weight is None else weight)).astype(x.dtype)


def apply_padding_mask(hidden_states: Array, attention_mask: Array) -> Array:
    """0 for the tokens that the mask's last T columns hide."""
    batch, length, _ = hidden_states.shape
    columns = attention_mask.shape[-1]
    mask = attention_mask.reshape(batch, columns)
    # A row of zeros has no padding if the mask is additive, which a negative value shows.
    is_valid = jnp.all((mask == 0) | (mask == 1), axis=1)
    is_valid &= jnp.any(mask == 1, axis=1) | jnp.all(mask >= 0)
    kept = (mask[:, columns - length :] == 1) | ~is_valid[:, None]
    return jnp.where(kept[:, :, None], hidden_states * nan_factor(~is_valid, hidden_states), 0)
