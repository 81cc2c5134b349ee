"""Parametric attention and its pool in plain JAX, by segment sums."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2_jax._ops.common.sequences import sequence_numbers

_PIECE = 256
# On a CPU, XLA's plain sums over the channels of `[1, T, D]` are far slower than its dots.
_product = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def forward(
    x: Array, keys: Array | None, query: Array, lengths: Array, **options: Any
) -> tuple[Array]:
    offsets = jnp.pad(jnp.cumsum(lengths, axis=1), ((0, 0), (1, 0)))
    attend: Any = partial(_attend, query=query, **options)
    return (jax.vmap(attend)(x, x if keys is None else keys, offsets).astype(x.dtype),)


def _attend(
    x: Array, keys: Array, offsets: Array, *, query: Array, pooled: bool, logit_clip: float | None
) -> Array:
    """Padding is one more sequence, number `count`, of zeros."""
    count, (numbers,) = len(offsets) - 1, sequence_numbers(offsets[None], len(x))
    real = jnp.arange(len(x))[:, None] < offsets[-1]
    x, keys = (jnp.where(real, rows.astype(jnp.float32), 0.0) for rows in (x, keys))
    logits = jnp.where(real[:, 0], _product("tk,k->t", keys, query.astype(jnp.float32)), 0.0)
    if logit_clip is not None:
        logits = _clip(logits, logit_clip)
    peaks = jax.ops.segment_max(lax.stop_gradient(logits), numbers, count + 1)
    weights = jnp.exp(logits - peaks[numbers])
    y = _product("td,t->td", x, weights / _sum_sequences(weights, numbers, count + 1)[numbers])
    return _sum_sequences(y, numbers, count + 1)[:count] if pooled else jnp.where(real, y, 0.0)


def _sum_sequences(values: Array, numbers: Array, count: int) -> Array:
    """Sums short pieces first, since one long chain of additions would lose accuracy."""
    pieces = numbers + jnp.arange(len(numbers), dtype=numbers.dtype) // _PIECE
    most = count + len(numbers) // _PIECE
    owners = jnp.zeros(most, numbers.dtype).at[pieces].max(numbers)
    return jax.ops.segment_sum(jax.ops.segment_sum(values, pieces, most), owners, count)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _clip(logits: Array, limit: float) -> Array:
    return logits.clip(-limit, limit)


_clip.defjvp(lambda limit, primals, tangents: (_clip(primals[0], limit), tangents[0]))
