"""Where a kernel reads a sequence's initial state, and writes its final one."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.slots import SNAPSHOT_STEP, Slots
from pallas_kernels.common.state_buffers import StateBuffers
from pallas_kernels.common.tiles import Span, all_of, iota, load_float, store
from pallas_kernels.runtime.launch import Index, Ref

PENDING = SNAPSHOT_STEP
"""A resumable state has room for so many tokens, and holds fewer."""


def resumable_size(key_size: int, value_size: int, gate_size: int) -> int:
    """The numbers for one head: its state, and k, v, g and beta of the pending tokens."""
    return key_size * value_size + PENDING * (key_size + value_size + gate_size + 1)


@dataclass(frozen=True)
class StateOrder:
    """The order of the axes in a row of `StateBuffers`: `[Hv, K, V]`, or `[Hv, V, K]`."""

    key_size: int
    value_size: int
    values_first: bool
    resumable_size: int | None = None  # If given, a head has so many numbers, and its state first.

    @property
    def shape(self) -> tuple[int, ...]:
        if self.resumable_size is not None:
            return (self.resumable_size,)
        sizes = self.key_size, self.value_size
        return sizes[::-1] if self.values_first else sizes

    @property
    def strides(self) -> tuple[int, int, int]:
        """Of the heads, the keys and the values."""
        inner = (1, self.key_size) if self.values_first else (self.value_size, 1)
        return self.resumable_size or self.key_size * self.value_size, *inner


class StateTile(NamedTuple):
    """A block of a head's state, as `[keys, columns]` or transposed."""

    order: StateOrder
    head: Index
    keys: Span
    columns: Span
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        sizes = self.keys.size, self.columns.size
        return sizes[::-1] if self.transposed else sizes

    def read(self, ref: Ref | None, index: Index, where: Array | None = None) -> Array:
        """In float32. Without a ref it is 0."""
        if ref is None:
            return jnp.zeros(self.shape, jnp.float32)
        places, mask = self._places(where)
        return load_float(ref, index, places, where=mask)

    def write(self, ref: Ref, index: Index, tile: Array, where: Array | None = None) -> None:
        places, mask = self._places(where)
        store(ref, index, places, value=tile, where=mask)

    def _places(self, mask: Array | None) -> tuple[Array, Array | None]:
        head_stride, *strides = self.order.strides
        places = self.head * head_stride
        for axis, (span, stride) in enumerate(zip((self.keys, self.columns), strides, strict=True)):
            steps = iota(self.shape, axis ^ self.transposed)
            places += (span.start + steps) * stride
            if span.count is not None:
                mask = all_of(mask, steps < span.count)
        return places, mask


class StateIO(NamedTuple):
    """A launch argument of the scans."""

    order: StateOrder
    buffers: StateBuffers
    slots: Slots = Slots()

    @property
    def writes_final(self) -> bool:
        """A resumable state holds only a snapshot, from the end of its last whole chunk."""
        return self.buffers.final is not None and self.order.resumable_size is None

    def first(self, tile: StateTile, number: Index, where: Array | None = None) -> Array:
        """The state that a sequence starts from."""
        slot = self.slots.find(number)
        return tile.read(self.buffers.source, slot.source, all_of(where, slot.reads))

    def for_reading(self) -> "StateIO":
        return self._replace(buffers=self.buffers.for_reading())


class BackwardIO(NamedTuple):
    """For a backward pass: one scan starts from the state, and one from the last one's gradient."""

    forward: StateIO
    reverse: StateIO


NO_STATES = StateIO(StateOrder(0, 0, values_first=False), StateBuffers())
