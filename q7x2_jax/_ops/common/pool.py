"""What a call does with a server's pool, for the versions in plain JAX."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.slots import SNAPSHOT_STEP, SlotIndices
from q7x2_jax._core.checks import as_int32, by_row
from q7x2_jax._core.refusals import nan_where
from q7x2_jax._ops.common.sequences import sequence_numbers


def pool_arguments(batch: int, cu_seqlens: Any, *indices: Any) -> tuple[Any, ...]:
    """The offsets and a pool's indices, as the primitives take them."""
    return by_row(batch, cu_seqlens, *(x if x is None else as_int32(x) for x in indices))


class PoolUse(NamedTuple):
    """For `[B, N]` sequences. A slot that is not to be read or written is the pool's size.

    Attributes:
        sources: The slot that each starts from.
        targets: `[B, N, M]`: the slots that it writes.
        after: The same shape: after how many of its tokens it writes each.
        is_padding: It gives 0.
        is_refused: It gives NaN.
    """

    sources: Array
    targets: Array
    after: Array
    is_padding: Array
    is_refused: Array

    @classmethod
    def of(cls, indices: SlotIndices, lengths: Array, size: int) -> "PoolUse":
        state, starts, at, snapshots = indices
        is_padding = jnp.zeros(lengths.shape, bool) if state.ndim == 3 else state < 0
        starts = state if starts is None else starts
        refused = starts >= size
        if state.ndim == 3:
            after = jnp.broadcast_to(jnp.arange(1, state.shape[2] + 1), state.shape)
            targets = jnp.where(after <= lengths[..., None], state, -1)
            refused |= lengths > state.shape[2]
        elif snapshots is None:
            targets, after = state[..., None], lengths[..., None]
        else:
            targets = jnp.stack([state, jnp.where(is_padding, -1, snapshots)], axis=2)
            after = jnp.stack([lengths, at], axis=2)
            refused |= (snapshots >= 0) & ((at <= 0) | (at > lengths) | (at % SNAPSHOT_STEP != 0))

        def writers(slots: Array) -> Array:
            return jnp.sum(slots[..., None] == targets.reshape(-1), axis=-1) * (slots >= 0)

        refused |= ((targets >= size) | (writers(targets) > 1)).any(axis=2)
        refused |= writers(starts) > jnp.sum(targets == starts[..., None], axis=2)
        is_usable = ~is_padding & ~refused
        return cls(
            jnp.where(is_usable & (starts >= 0), starts, size),
            jnp.where(is_usable[..., None] & (targets >= 0), targets, size),
            *(after, is_padding, refused & ~is_padding),
        )

    def with_drafts(self, accepted: Array, lengths: Array, drafts: int, size: int) -> "PoolUse":
        """For a convolution's slots with `drafts` more columns, which hold each token's state."""
        fits = (accepted > 0) & (jnp.maximum(accepted, lengths) <= drafts + 1)
        return self._replace(
            targets=jnp.where((fits & (lengths > 0))[..., None], self.targets, size),
            after=jnp.ones_like(self.after),
            is_refused=(self.is_refused | ~fits) & ~self.is_padding,
        )

    def blank(self, out: Array, offsets: Array | None) -> Array:
        """`[B, T, ...]` outputs, with 0 for padding rows and NaN for refused sequences."""
        flags: Any = self.is_padding, self.is_refused
        if offsets is not None:  # From a flag for each sequence to one for each token.
            numbers = sequence_numbers(offsets, out.shape[1]) + 1
            flags = (jnp.take_along_axis(jnp.pad(x, ((0, 0), (1, 1))), numbers, 1) for x in flags)
        is_padding, is_refused = flags
        is_padding = jnp.expand_dims(is_padding, range(2, out.ndim))
        return nan_where(is_refused, jnp.where(is_padding, 0, out))


def lengths_of(offsets: Array | None, batch: int, length: int) -> Array:
    return jnp.full((batch, 1), length) if offsets is None else jnp.diff(offsets, axis=1)


def read_slots(pool: Array, slots: Array) -> Array:
    """In float32 or wider, with 0 for a slot past the pool."""
    wide = jnp.promote_types(pool.dtype, jnp.float32)
    if not pool.size:
        return jnp.zeros(slots.shape + pool.shape[1:], wide)
    return pool.at[slots].get(mode="fill", fill_value=0).astype(wide)


def write_slots(pool: Array, slots: Array, states: Array) -> Array:
    """Leaves out the slots past the pool."""
    return pool.at[slots].set(states.astype(pool.dtype), mode="drop") if pool.size else pool
