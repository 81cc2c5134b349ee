"""The gates' definition."""

import jax
import jax.numpy as jnp
from jax import Array

from q7x2_jax._ops.common.reference import l2_normalize, wide_dtype


def fused_gdn_gating(
    q: Array, k: Array, *, b: Array, a: Array, a_log: Array, dt_bias: Array
) -> tuple[Array, Array, Array, Array]:
    """Unit q and k for each value head, `sigmoid(b)` and `−exp(a_log)·softplus(a + dt_bias)`."""
    wide, group = wide_dtype(q), b.shape[2] // q.shape[2]
    q, k = (jnp.repeat(l2_normalize(x.astype(wide)), group, axis=2).astype(x.dtype) for x in (q, k))
    g = -jnp.exp(a_log.astype(wide)) * jax.nn.softplus(a.astype(wide) + dt_bias)
    return q, k, jax.nn.sigmoid(b.astype(wide)).astype(b.dtype), g
