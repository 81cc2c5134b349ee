"""Attention in plain JAX, a block of queries at a time, so that no T × T array is made."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

_MOST_QUERIES = 512  # In a block.
_MOST_SCORES = 2**28  # Likewise.


def forward(q: Array, k: Array, v: Array, last: Array | None, ends: Array | None) -> tuple[Array]:
    (batch, length, heads, group, size), keys = q.shape, jnp.arange(k.shape[1], dtype=jnp.int32)
    if last is None:
        last = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))

    def attend_token(k: Array, v: Array, token: tuple[Array, Array]) -> Array:
        q, last = token[0], token[1][:, None]
        seen = keys <= last if ends is None else (keys <= last) & (last < ends)
        scores = jnp.einsum("bhgc,bshc->bhgs", q, k.astype(q.dtype), preferred_element_type="f")
        weights = jax.nn.softmax(scores * size**-0.5, where=seen[:, None, None])
        return jnp.einsum("bhgs,bshc->bhgc", weights.astype(q.dtype), v.astype(q.dtype))

    room = min(max(_MOST_SCORES // max(batch * len(keys) * heads * group, 1), 16), _MOST_QUERIES)
    if length > room:  # Their gradients are summed over the blocks.
        k, v = k.astype(jnp.float32), v.astype(jnp.float32)
    attend = partial(jax.checkpoint(attend_token, prevent_cse=False), k, v)
    return (lax.map(attend, (q.swapaxes(0, 1), last.T), batch_size=room).swapaxes(0, 1),)
