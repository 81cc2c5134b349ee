"""Padding masks as offsets, and offsets as padding masks."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from q7x2_jax._checks import as_int32, host_values
from q7x2_jax._layer import refuse_holes
from q7x2_jax._ops.padding_mask import check_mask
from q7x2_jax.parallel._peers import Peers


def real_tokens_and_offsets(
    mask: Any, cu_seqlens: Any, batch: int, length: int, peers: Peers | None
) -> tuple[Any, Any]:
    """Both, from whichever a call gave. With neither, nothing is padding, and both are None."""
    if mask is None:
        return None if cu_seqlens is None else _tokens_within(cu_seqlens, length, peers), cu_seqlens
    if peers is None:
        return _read_mask(mask, batch, length)
    return _read_cut_mask(mask, batch, length, peers)


def _read_mask(mask: Any, batch: int, length: int) -> tuple[Bool[Array, "B T"], Int[Array, "B 2"]]:
    """Which tokens are real, and the span from each row's first real token to its last."""
    check_mask(mask, batch, length)

    def last_columns(mask: Any) -> Any:
        return mask.reshape(batch, mask.shape[-1])[:, mask.shape[-1] - length :] != 0

    if (values := host_values(mask)) is not None:
        refuse_holes(last_columns(values))
    real, positions = jnp.asarray(last_columns(mask)), jnp.arange(length, dtype=jnp.int32)[None]
    end = jnp.max(jnp.where(real, positions + 1, 0), axis=1, initial=0)
    start = jnp.min(jnp.where(real, positions, length), axis=1, initial=length)
    return real, jnp.stack([jnp.minimum(start, end), end], axis=1)


def _read_cut_mask(
    mask: Any, batch: int, length: int, peers: Peers
) -> tuple[Bool[Array, "B T"], Int[Array, "B 2"]]:
    """`_read_mask` for a device's part of the rows. The mask is cut like them, or is whole."""
    check_mask(mask, batch, length)
    first, total = peers.rank() * length, peers.count * length
    if mask.shape[-1] >= total:
        real, offsets = _read_mask(mask, batch, total)
        return lax.dynamic_slice_in_dim(real, first, length, axis=1), offsets
    if mask.shape[-1] != length:
        raise ValueError(
            f"with axis_name, attention_mask must have this device's {length} columns, or at least "
            f"the whole rows' {total}, got {mask.shape[-1]}"
        )
    real, own = _read_mask(mask, batch, length)
    has_tokens = own[:, 1] > 0
    start = peers.least(jnp.where(has_tokens, first + own[:, 0], total))
    end = -peers.least(-jnp.where(has_tokens, first + own[:, 1], 0))
    return real, jnp.stack([jnp.minimum(start, end), end], axis=1)


def _tokens_within(cu_seqlens: Any, length: int, peers: Peers | None) -> Bool[Array, "B T"]:
    """Which tokens, of the rows or of a device's part of them, belong to a packed sequence."""
    offsets = jnp.atleast_2d(as_int32(cu_seqlens))
    positions = jnp.arange(length, dtype=jnp.int32)[None]
    if peers is not None:
        positions += peers.rank() * length
    return (positions >= offsets[:, :1]) & (positions < offsets[:, -1:])
