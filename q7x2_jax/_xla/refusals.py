"""Which rows have offsets, lengths or a mask without a meaning.

Values that are traced or on a GPU cannot raise an error. The rows that they concern are *refused*:
all their results are NaN.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def refused_by_offsets(offsets: Array, length: int) -> Array:
    """For `[B, N + 1]` offsets, the rows in which they decrease or leave `[0, length]`."""
    falls = jnp.any(offsets[:, 1:] < offsets[:, :-1], axis=1)
    return falls | jnp.any((offsets < 0) | (offsets > length), axis=1)


def refused_by_lengths(lengths: Array, rows: int) -> Array:
    """For `[B, N]` lengths, the rows in which one is negative or their sum passes `rows`."""
    # The running sum passes `rows` before it can wrap round.
    ends = lax.cumsum(lengths.astype(jnp.uint32), axis=1)
    return jnp.any((lengths < 0) | (ends > rows), axis=1)


def refused_by_mask(mask: Array) -> Array:
    """For a `[B, S]` mask, the rows with other values than 0 and 1.

    An additive mask has 0 for a real token, so a row without padding would look all masked. A
    negative value anywhere gives it away, and then rows without a 1 are refused too.
    """
    has_other = jnp.any((mask != 0) & (mask != 1), axis=1)
    return has_other | (jnp.any(mask < 0) & ~jnp.any(mask == 1, axis=1))


def nan_where(refused: Array, x: Array) -> Array:
    """`x`, with NaN where `refused`, which has its leading axes."""
    return jnp.where(refused.reshape(refused.shape + (1,) * (x.ndim - refused.ndim)), jnp.nan, x)


def screen_offsets(position: int, *inputs: Any) -> tuple[Sequence[Any], Array | None]:
    """An `Op`'s `screen`, for tokens as its first input and offsets at `position`."""
    if inputs[position] is None:
        return inputs, None
    refused = refused_by_offsets(inputs[position], inputs[0].shape[1])
    offsets = jnp.where(refused[:, None], 0, inputs[position])
    return [*inputs[:position], offsets, *inputs[position + 1 :]], refused
