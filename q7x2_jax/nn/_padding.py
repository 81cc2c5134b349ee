"""Padding masks as offsets, and offsets as padding masks."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from q7x2_jax._checks import as_int32, host_values
from q7x2_jax._ops.padding_mask import check_mask


def read_mask(mask: Any, batch: int, length: int) -> tuple[Bool[Array, "B T"], Int[Array, "B 2"]]:
    """Which tokens are real, and the span from each row's first real token to its last."""
    check_mask(mask, batch, length)

    def last_columns(mask: Any) -> Any:
        return mask.reshape(batch, mask.shape[-1])[:, mask.shape[-1] - length :] != 0

    if (values := host_values(mask)) is not None:
        _refuse_holes(last_columns(values))
    real, positions = jnp.asarray(last_columns(mask)), jnp.arange(length, dtype=jnp.int32)[None]
    end = jnp.max(jnp.where(real, positions + 1, 0), axis=1, initial=0)
    start = jnp.min(jnp.where(real, positions, length), axis=1, initial=length)
    return real, jnp.stack([jnp.minimum(start, end), end], axis=1)


def tokens_within(cu_seqlens: Any, length: int) -> Bool[Array, "B T"]:
    """Which tokens belong to a packed sequence."""
    offsets = jnp.atleast_2d(as_int32(cu_seqlens))
    positions = jnp.arange(length, dtype=jnp.int32)[None]
    return (positions >= offsets[:, :1]) & (positions < offsets[:, -1:])


def _refuse_holes(real: np.ndarray) -> None:
    begun = np.logical_or.accumulate(real, axis=1)
    unfinished = np.logical_or.accumulate(real[:, ::-1], axis=1)[:, ::-1]
    if (holes := np.argwhere(begun & unfinished & ~real)).size:
        row, token = holes[0]
        raise ValueError(
            f"attention_mask must have no hole between real tokens, got one at token {token} of "
            f"row {row}. To put several sequences in a row, pass cu_seqlens instead."
        )
