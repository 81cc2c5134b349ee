"""Where a sequence's state lives: in a row of its own, or in a slot of a server's pool."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.sequences import flatten, unflatten
from pallas_kernels.common.tiles import Span, ceil_div, iota, load, pick
from pallas_kernels.runtime.launch import Index, InPlace, Output, Ref

_COMPARED = 256  # Slot indices that are read at a time.


class Slot(NamedTuple):
    """One sequence's place among the states. Without a pool, the flags are None."""

    index: Index  # Always inside the pool.
    is_usable: Array | None  # If not, the sequence writes no state.
    is_padding: Array | None

    def output(self, tile: Array) -> Array:
        """The sequence's output: 0 for a padding row, and NaN if its slot cannot be used."""
        if self.is_usable is None or self.is_padding is None:
            return tile
        blank = lax.select(self.is_padding, jnp.float32(0), jnp.float32(jnp.nan))
        return jnp.where(self.is_usable, tile, blank)


class Slots(NamedTuple):
    """A launch argument. Without `indices`, sequence n reads and writes row n."""

    initial: Ref | None
    final: Ref | None
    in_place: bool = False  # Whether `final` starts as the initial states, as a pool does.
    indices: Ref | None = None
    size: Index | None = None  # Of the pool.
    sequences: Index = None
    may_repeat: bool = False

    @classmethod
    def of(cls, states: Array | None, final: Output | None, indices: Array | None) -> "Slots":
        """Takes states as `[B, N, ...]`, or a pool with indices as `[B, N]`."""
        if indices is None:
            return cls(flatten(states)[0], final)
        assert states is not None
        count = indices.size
        return cls(None, InPlace(states), True, indices.reshape(-1), len(states), count, count > 1)

    def result(self, batch: int) -> Array | None:
        return self.final if self.indices is not None else unflatten(batch, self.final)[0]

    @property
    def source(self) -> Ref | None:
        return self.final if self.in_place else self.initial

    def find(self, number: Index) -> Slot:
        """Where sequence `number` keeps its state."""
        if self.indices is None:
            return Slot(number, None, None)
        index = self.indices[number]
        is_inside = (index >= 0) & (index < self.size)
        return Slot(pick(is_inside, index, 0), is_inside, index < 0)

    def unless_shared(self, slot: Slot) -> Slot:
        """Marks the slot as unusable if another sequence of the call names it too."""
        if self.indices is None or not self.may_repeat:
            return slot

        def count_uses(i: Array, uses: Array) -> Array:
            span = Span(i * _COMPARED, _COMPARED, self.sequences - i * _COMPARED)
            exists = iota((_COMPARED,), 0) < self.sequences - i * _COMPARED
            is_same = exists & (load(self.indices, span) == slot.index)
            return uses + is_same.astype(jnp.int32)

        blocks = ceil_div(self.sequences, _COMPARED)
        uses = lax.fori_loop(0, blocks, count_uses, jnp.zeros(_COMPARED, jnp.int32))
        assert slot.is_usable is not None
        return slot._replace(is_usable=slot.is_usable & (jnp.sum(uses) == 1))
