"""The gated delta rule in plain JAX, one token at a time."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from q7x2_jax._ops.common.pool import on_slots
from q7x2_jax._ops.delta_rule import xla_chunked as chunk_rule
from q7x2_jax._ops.gating.xla import l2_normalize


def _step(
    state: Array, token: Sequence[Array], *, scale: float, normalize: bool, precision: Any = None
) -> tuple[Array, Array]:
    """The state after a chunk of one token, and its output. The sums need no matrix product."""
    q, k, v, g, beta = (x[:, 0].astype(jnp.float32) for x in token)
    if normalize:
        q, k = l2_normalize(q), l2_normalize(k)
    q, k = (jnp.repeat(x, v.shape[1] // x.shape[1], axis=1)[..., None] for x in (q, k))
    decay = jnp.exp(g)[..., None]
    error = beta[..., None] * (v - decay * jnp.sum(k * state, axis=2))
    out = decay * jnp.sum(q * state, axis=2) + jnp.sum(q * k, axis=2) * error
    return decay[..., None] * state + k * error[:, :, None], scale * out[:, None]


def forward(*inputs: Any, final_state: bool, **options: Any) -> tuple[Array, Array | None]:
    *tokens, state, offsets = inputs
    v = tokens[2]
    if offsets is None and state is not None and v.shape[1] == 1:  # A loop would copy the state.
        state, out = _step(state[:, 0].astype(jnp.float32), tokens, **options)
        return out.astype(v.dtype), state[:, None] if final_state else None
    return chunk_rule.forward(*inputs, final_state=final_state, chunk=1, step=_step, **options)


def forward_in_pool(*inputs: Any, **options: Any) -> tuple[Array, Array]:
    *tokens, pool, offsets, indices = inputs
    return on_slots(
        lambda states: forward(*tokens, states, offsets, **options), pool, indices, offsets
    )
