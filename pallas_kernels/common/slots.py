"""Which slot of a server's pool each sequence starts from, and which slots it writes.

Slots are data that the host may not have seen. A sequence is *refused* if it names a slot past the
pool, writes a slot that is written twice, or starts from one that another sequence writes. It then
gives NaN and writes nothing. A small kernel finds these sequences. Only a plain decode step, with
one slot for each sequence, saves that launch and checks for itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, flatten
from pallas_kernels.common.tiles import ceil_div, iota, pick
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

SNAPSHOT_STEP = 64
"""Snapshots are taken at multiples of this many tokens, where a chunk of any size ends."""

_FROM_ZERO, _PADDING, _REFUSED = -1, -2, -3  # What `Slots.sources` holds in place of a slot.
_COMPARED = 256  # Sequences whose slots are read at a time.


class SlotIndices(NamedTuple):
    """A call's indices, with an entry for each sequence. A negative slot is none.

    Attributes:
        state: Gets the last state. With a further axis, it gets the state after each token.
        start: Holds the first state; `state` by default.
        snapshot_at: After so many tokens the state also goes to the next.
        snapshot: Gets that state.
    """

    state: Ref
    start: Ref = None
    snapshot_at: Ref = None
    snapshot: Ref = None


class Slot(NamedTuple):
    """Where sequence `number` starts. Without a pool, the flags are None."""

    number: Index
    source: Index  # Always inside the pool.
    reads: Array | None = None  # If not, it starts from 0.
    is_usable: Array | None = None  # If not, it writes no state.
    is_padding: Array | None = None

    def output(self, tile: Array) -> Array:
        """The sequence's output: 0 for a padding row, and NaN if it is refused."""
        if self.is_usable is None or self.is_padding is None:
            return tile
        blank = lax.select(self.is_padding, jnp.float32(0), jnp.float32(jnp.nan))
        return jnp.where(self.is_usable, tile, blank)


class Slots(NamedTuple):
    """A launch argument. Without `indices`, sequence n reads and writes row n of the states."""

    indices: SlotIndices | None = None
    sources: Ref | None = None  # If None, the kernel validates the slots with the fields below.
    size: Index = None  # Of the pool.
    sequences: Index = None
    may_repeat: bool = False

    @classmethod
    def of(
        cls, rows: Rows, indices: SlotIndices | None, pool: Array | None, *, checked: bool = False
    ) -> "Slots":
        """Takes indices as `[B, N, ...]`. With `checked`, no kernel has to check for itself."""
        if indices is None:
            return cls()
        assert pool is not None
        flat = SlotIndices(*flatten(*indices))
        count = len(flat.state)
        if not checked and flat.start is None and flat.snapshot is None:
            return cls(flat, None, len(pool), count, count > 1)
        *_, sources = launch(
            _check_slots, rows, flat, len(pool), count, Output((count,), jnp.int32), programs=count
        )
        return cls(flat._replace(start=None), sources)

    @property
    def is_by_token(self) -> bool:
        return self.indices is not None and len(self.indices.state.shape) == 2

    @property
    def has_snapshots(self) -> bool:
        return self.indices is not None and self.indices.snapshot is not None

    def find(self, number: Index) -> Slot:
        """Follow it with `unless_shared`, which can overlap with the loads of the state."""
        if self.indices is None:
            return Slot(number, number)
        if self.sources is not None:
            code = self.sources[number]
            return Slot(number, jnp.maximum(code, 0), code >= 0, code >= -1, code == _PADDING)
        index = self.indices.state[number]
        is_inside = (index >= 0) & (index < self.size)
        return Slot(number, pick(is_inside, index, 0), is_inside, is_inside, index < 0)

    def unless_shared(self, slot: Slot) -> Slot:
        """Refuses the sequence if another one names its slot, unless the check has seen to that."""
        if self.indices is None or not self.may_repeat:
            return slot
        named = self.indices.state

        def clashes(others: Array) -> Array:
            return (named[others] == slot.source) & (others != slot.number)

        assert slot.is_usable is not None
        return slot._replace(is_usable=slot.is_usable & ~_any(self.sequences, 1, clashes))

    def target(self, slot: Slot, token: Index = None) -> tuple[Index, Array | None]:
        """The slot for the last state, or for that after a token, and whether to write it."""
        if self.indices is None or self.sources is None:
            return slot.source, slot.is_usable
        place = slot.number if token is None else (slot.number, token)
        index = self.indices.state[place]
        writes = slot.is_usable & (index >= 0)
        return pick(writes, index, 0), writes

    def snapshot(self, slot: Slot) -> tuple[Index, Index]:
        """After how many tokens the sequence takes its snapshot, or −1, and the slot for that."""
        assert self.indices is not None
        index = self.indices.snapshot[slot.number]
        writes = slot.is_usable & (index >= 0)
        return pick(writes, self.indices.snapshot_at[slot.number], -1), pick(writes, index, 0)

    def for_each_write(
        self, slot: Slot, length: Index, write: Callable[[Index, Index], None]
    ) -> None:
        """Calls `write(tokens, index)` for each slot that gets the state after so many tokens."""

        def visit(tokens: Index, index: Index, writes: Array | None) -> None:
            pl.when(writes is None or writes)(lambda: write(tokens, index))

        if self.is_by_token:
            assert slot.is_usable is not None
            pl.loop(0, pick(slot.is_usable, length, 0))(
                lambda t: visit(t + 1, *self.target(slot, t))
            )
            return
        visit(length, *self.target(slot))
        if self.has_snapshots:
            tokens, index = self.snapshot(slot)
            visit(tokens, index, tokens > 0)


def _any(sequences: Index, columns: int, test: Callable[[Array], Array]) -> Array:
    """Whether `test` holds anywhere on `[sequences, columns]`, for a tile of sequence numbers."""
    shape = (_COMPARED, columns)

    def visit(i: Array, found: Array) -> Array:
        numbers = jnp.minimum(i * _COMPARED + iota(shape, 0), sequences - 1)
        return found | test(numbers).astype(jnp.int32)

    blocks = ceil_div(sequences, _COMPARED)
    return jnp.max(lax.fori_loop(0, blocks, visit, jnp.zeros(shape, jnp.int32))) > 0


def _check_slots(rows: Rows, given: SlotIndices, size: Index, sequences: Index, out: Ref) -> None:
    """A program checks one sequence against all, and writes its entry of `Slots.sources`."""
    own, is_by_token = pl.program_id(0), len(given.state.shape) == 2
    depth = given.state.shape[1] if is_by_token else 1

    def written(number: Index, token: Index) -> Array:
        """The slot that a sequence writes after a token, or at its end. Negative if none."""
        if not is_by_token:
            return given.state[number]
        exists = token < jnp.minimum(rows.length_of(number), depth)
        return jnp.where(exists, given.state[number, jnp.minimum(token, depth - 1)], -1)

    def snapshot(number: Index) -> Array:
        return jnp.where(given.state[number] < 0, -1, given.snapshot[number])

    start, length = (given.state if given.start is None else given.start)[own], rows.length_of(own)

    def clashes(others: Array) -> Array:
        tokens, is_other = iota(others.shape, 1), others != own
        theirs = written(others, tokens)

        def same(slots: Array, mine: Array) -> Array:
            return (slots == mine) & (mine >= 0)

        def compare(token: Array, found: Array) -> Array:
            mine = written(own, token)
            is_twice = same(theirs, mine) & (is_other | (tokens != token))
            return found | (is_twice | (mine >= size)).astype(jnp.int32)

        found = lax.fori_loop(0, depth, compare, jnp.zeros(others.shape, jnp.int32)) > 0
        found |= same(theirs, start) & is_other
        if given.snapshot is not None:
            snapshots, mine = snapshot(others), snapshot(own)
            found |= same(theirs, mine) | same(snapshots, given.state[own])
            found |= (same(snapshots, mine) | same(snapshots, start)) & is_other
        return found

    is_refused = _any(sequences, pl.next_power_of_2(depth), clashes) | (start >= size)
    if rows.offsets is not None:
        is_refused |= rows.is_refused(rows.row_of(own))
    if is_by_token:
        is_refused |= length > depth
    if given.snapshot_at is not None:
        at, index = given.snapshot_at[own], snapshot(own)
        is_misplaced = (at <= 0) | (at > length) | (at & SNAPSHOT_STEP - 1 != 0)
        is_refused |= (index >= size) | ((index >= 0) & is_misplaced)
    code = pick(is_refused, _REFUSED, jnp.maximum(start, _FROM_ZERO))
    out[own] = code if is_by_token else pick(given.state[own] < 0, _PADDING, code)
