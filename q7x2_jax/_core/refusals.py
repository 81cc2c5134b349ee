"""Which rows have offsets, parents, lengths or a mask without a meaning.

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


def refused_by_parents(parents: Any) -> Any:
    """For `[B, N]` parents, the rows in which one is neither −1 nor an earlier sequence."""
    is_number = parents >= -1
    return ~(is_number & (parents < is_number.cumsum(1) - 1)).all(1)


def refused_by_lengths(lengths: Any, rows: int) -> Any:
    """For `[B, N]` lengths, the rows in which one is negative or their sum passes `rows`."""
    # The running sum passes `rows`, or turns negative, before it can wrap round to a good value.
    ends = lengths.cumsum(1)
    return ((lengths < 0) | (ends < 0) | (ends > rows)).any(1)


def refused_by_mask(mask: Any, total: Any = None) -> Any:
    """For a `[B, S]` mask, the rows with other values than 0 and 1.

    An additive mask has 0 for a real token, so a row without padding would look all masked. Rows
    without a 1 are thus refused too if any value is negative, or if the mask is all float zeros.
    If `mask` is a shard of a float mask, `total` is the sum of the whole.
    """
    is_set = mask != 0
    may_be_additive = (mask < 0).any()
    if "float" in str(mask.dtype):
        may_be_additive = may_be_additive | ~(is_set.any() if total is None else total > 0)
    return (mask != is_set).any(1) | (may_be_additive & ~is_set.any(1))


def nan_where(refused: Array, x: Array) -> Array:
    """`x`, with NaN where `refused`, which has its leading axes."""
    return jnp.where(refused.reshape(refused.shape + (1,) * (x.ndim - refused.ndim)), jnp.nan, x)
