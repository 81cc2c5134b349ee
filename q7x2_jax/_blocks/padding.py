"""The padding of a layer's call in JAX, from a mask, offsets or segment ids."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from q7x2_jax._core.checks import as_int32, check_mask
from q7x2_jax._core.padding import compact, within_offsets
from q7x2_jax._core.refusals import nan_where, refused_by_mask, refused_by_offsets
from q7x2_jax._ops.common.segments import Segments
from q7x2_jax._ops.common.sequences import sequence_numbers
from q7x2_jax.parallel._peers import Peers


class Padding(NamedTuple):
    """Which of a call's tokens are padding. With every field None, none is.

    Attributes:
        real: The tokens that are not padding, in the caller's order.
        offsets: What the ops take for the tokens that `remove` returns.
        refused: The rows whose mask has no meaning.
    """

    real: Bool[Array, "B T"] | None = None
    offsets: Int[Array, "*B offsets"] | None = None
    refused: Bool[Array, " B"] | None = None

    @classmethod
    def of(
        cls,
        x: Array,
        mask: Array | None,
        cu_seqlens: Array | None,
        segment_ids: Array | None,
        peers: Peers | None,
    ) -> "Padding":
        """With `peers`, a mask gives offsets on this device, and `cu_seqlens` span all."""
        if segment_ids is not None:
            segments = Segments.of(segment_ids, None)
            return cls(segments.real, segments.offsets)
        batch, length, _ = x.shape
        first, total = (
            (0, length) if peers is None else (peers.rank() * length, peers.count * length)
        )
        if cu_seqlens is not None:
            offsets = jnp.atleast_2d(as_int32(cu_seqlens))
            offsets = offsets if peers is None else peers.agreed(offsets, -1)
            positions = first + jnp.arange(length, dtype=jnp.int32)[None]
            return cls(within_offsets(offsets, positions, total), cu_seqlens)
        if mask is None:
            return cls()
        mask = _whole_mask(mask, batch, length, peers)
        refused = refused_by_mask(mask)
        real = (mask[:, mask.shape[1] - total :] != 0) | refused[:, None]
        if peers is not None:
            real = lax.dynamic_slice_in_dim(real, first, length, axis=1)
        start = jnp.sum(~real, axis=1, dtype=jnp.int32)
        return cls(real, jnp.stack([start, jnp.full_like(start, length)], axis=1), refused)

    def without_rows(self, state_indices: Array, shape: tuple[int, ...]) -> "Padding":
        """Also counts the tokens of a pool's padding rows, which have a negative slot."""
        if state_indices.ndim == 2:
            return self
        is_kept = jnp.asarray(state_indices >= 0).reshape(shape[0], -1)
        if self.offsets is not None and not self.is_from_mask:
            offsets = jnp.atleast_2d(as_int32(self.offsets))
            numbers = sequence_numbers(offsets, shape[1]) + 1
            is_kept = jnp.take_along_axis(jnp.pad(is_kept, ((0, 0), (1, 1))), numbers, 1)
            is_kept |= refused_by_offsets(offsets, shape[1])[:, None]
        is_kept = jnp.broadcast_to(is_kept, shape[:2])
        return self._replace(real=is_kept if self.real is None else self.real & is_kept)

    @property
    def is_from_mask(self) -> bool:
        return self.refused is not None

    def remove(self, x: Array) -> Array:
        """`[B, T, D]` tokens for the ops, with 0 for padding: a NaN would reach the gradients."""
        if self.refused is None or self.real is None:
            return self._cleared(x)
        x = nan_where(self.refused, x)
        return self._cleared(x) if x.shape[1] <= 1 else move_to_end(x, self.real)

    def restore(self, y: Array) -> Array:
        """Results in the caller's order. Padding gets 0, and its cotangents go nowhere."""
        if self.refused is None or self.real is None or y.shape[1] <= 1:
            return self._cleared(y)
        return _by_row(lambda y, at: at(y).get(mode="fill", fill_value=0, **_UNIQUE), y, self.real)

    def _cleared(self, x: Array) -> Array:
        return x if self.real is None else jnp.where(self.real[..., None], x, 0)


_UNIQUE: dict[str, Any] = {"unique_indices": True}


def move_to_end(x: Array, real: Array) -> Array:
    """Each row's real tokens in their order, after zeros."""
    return _by_row(lambda x, at: at(jnp.zeros_like(x)).set(x, mode="drop", **_UNIQUE), x, real)


def _by_row(move: Callable[..., Array], x: Array, real: Array) -> Array:
    """Runs `move(row, at)`, where `at(row)` indexes the places that real tokens are moved to."""

    def on_rows(x: Array, real: Array) -> Array:
        length = real.shape[1]
        places, _ = compact(jnp, real, jnp.arange(length, dtype=jnp.int32)[None])
        places = jnp.where(real, places, places + length)  # Past the end, padding is dropped.
        return jax.vmap(lambda row, places: move(row, lambda a: a.at[places]))(x, places)

    sharding = jax.typeof(x).sharding
    if sharding.mesh.explicit_axes:
        axes = sharding.mesh.explicit_axes
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.auto_axes(on_rows, axes=axes, out_sharding=sharding.spec)(x, real)
    return on_rows(x, real)


def _whole_mask(mask: Array, batch: int, length: int, peers: Peers | None) -> Array:
    """The `[B, S]` mask of whole rows. With `peers`, the given one is cut like them or is whole."""
    check_mask(mask, batch, length)
    columns = mask.shape[-1]
    mask = jnp.asarray(mask).reshape(batch, columns)
    if peers is None:
        return mask
    if columns >= peers.count * length:
        return peers.agreed(mask, 2)  # A row with a 2 is refused.
    if columns != length:
        raise ValueError(
            f"with axis_name, attention_mask must have this device's {length} columns, or at least "
            f"the whole rows' {peers.count * length}, got {columns}"
        )
    return peers.join(mask)


def past_tokens(peers: Peers, x: Array, offsets: Array, past: Array) -> tuple[Array, Array]:
    """The last real tokens before this device's part of the rows, and those of the whole rows.

    Args:
        peers: The devices that share the rows.
        x: This device's `[B, T, C]`, with its real tokens at the end.
        offsets: Their `[B, 2]` bounds.
        past: The `[B, W − 1, C]` tokens before the rows.
    """
    length, memory = x.shape[1], past.shape[1]
    size = min(length, memory)
    tails = peers.join(x[:, length - size :]).astype(past.dtype)
    real = peers.join(jnp.arange(length - size, length)[None] >= offsets[:, :1])
    tokens = jnp.concatenate([peers.agreed(past, jnp.nan), tails], axis=1)
    real = jnp.pad(real, ((0, 0), (memory, 0)), constant_values=True)
    is_earlier = jnp.arange(real.shape[1]) < memory + peers.rank() * size
    before, last = (move_to_end(tokens, kept)[:, -memory:] for kept in (real & is_earlier, real))
    return before, last
