"""Where a sequence's state lives: in a row of its own, or in a slot of a server's pool."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.launch import Index, InPlace, Output, Ref
from pallas_kernels.sequences import flatten, unflatten
from pallas_kernels.tiles import pick


class Slots(NamedTuple):
    """A launch argument. Without `indices`, sequence n reads and writes row n."""

    initial: Ref | None
    final: Ref | None
    in_place: bool = False  # Whether `final` starts as the initial states, as a pool does.
    indices: Ref | None = None
    size: Index | None = None

    @classmethod
    def of(cls, states: Array | None, final: Output | None, indices: Array | None) -> "Slots":
        """From states as `[B, N, ...]`, or from a pool with indices as `[B, N]`."""
        if indices is None:
            return cls(flatten(states)[0], final)
        assert states is not None
        return cls(None, InPlace(states), True, indices.reshape(-1), len(states))

    def result(self, batch: int) -> Array | None:
        return self.final if self.indices is not None else unflatten(batch, self.final)[0]

    @property
    def source(self) -> Ref | None:
        return self.final if self.in_place else self.initial

    def find(self, number: Index) -> tuple[Index, Array | None]:
        """A sequence's row, and whether it has one where that is in doubt."""
        if self.indices is None:
            return number, None
        slot = self.indices[number]
        real = (slot >= 0) & (slot < self.size)
        return pick(real, slot, 0), real


def unless_padding(real: Array | None, tile: Array) -> Array:
    return tile if real is None else jnp.where(real, tile, 0.0)
