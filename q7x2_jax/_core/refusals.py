"""Which rows have offsets, lengths or a mask without a meaning.

Values that are traced or on a GPU cannot raise an error. The rows that they concern are *refused*:
all their results are NaN. The `refused_by` functions take JAX arrays and torch tensors alike.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

PAST_ANY_POOL = 2**31 - 1
"""A slot that gets a sequence refused."""


def refused_by_offsets(offsets: Any, length: int) -> Any:
    """For `[B, N + 1]` offsets, the rows in which they decrease or leave `[0, length]`."""
    falls = (offsets[:, 1:] < offsets[:, :-1]).any(1)
    return falls | (offsets[:, 0] < 0) | (offsets[:, -1] > length)


def refused_by_lengths(lengths: Any, rows: int) -> Any:
    """For `[B, N]` lengths, the rows in which one is negative or their sum passes `rows`."""
    # The running sum passes `rows`, or turns negative, before it can wrap round to a good value.
    ends = lengths.cumsum(1)
    return ((lengths < 0) | (ends < 0) | (ends > rows)).any(1)


def refused_by_mask(mask: Any) -> Any:
    """For a `[B, S]` mask, the rows with other values than 0 and 1.

    An additive mask has 0 for a real token, so a row without padding would look all masked. A
    negative value anywhere gives it away, and then rows without a 1 are refused too.
    """
    is_set = mask != 0
    return (mask != is_set).any(1) | ((mask < 0).any() & ~is_set.any(1))


def nan_where(refused: Array, x: Array) -> Array:
    """`x`, with NaN where `refused`, which has its leading axes."""
    return jnp.where(refused.reshape(refused.shape + (1,) * (x.ndim - refused.ndim)), jnp.nan, x)
