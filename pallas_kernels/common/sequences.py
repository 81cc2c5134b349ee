"""How a program finds its sequences on the flat token axis.

The axis holds rows of `length` tokens, end to end. A row is one sequence, or is cut into `count`
sequences by offsets. A kernel divides each sequence into segments that are aligned with the
sequence's start, and a program takes the segments that *start* in its own partition of the row. So
the grid depends on the number of tokens alone, and an empty sequence costs nothing.

Offsets are data that the host may not have seen. A small kernel checks them first, and *refuses* a
row whose offsets decrease or leave it, or whose parents make no tree, by setting the offsets all to
−1. Such a row is all padding and all its sequences are empty, and kernels write NaN wherever they
would write for those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.tiles import Span, ceil_div, div, iota, load, pick, store
from pallas_kernels.runtime.launch import Index, Output, Ref, launch
from pallas_kernels.runtime.residuals import residual

_Carry = TypeVar("_Carry")
_PROBES = 32  # Offsets that a search reads at a time: one for each thread of a warp.
_WAYS = 4  # Without vectors, the parts into which a step of the search divides the offsets.
_CHECKED = 1024  # Offsets that the check reads at a time.


class Sequence(NamedTuple):
    """Sequence `number` of all rows, and its tokens `[start, end)` on the flat axis."""

    number: Index
    start: Index
    end: Index

    def tokens(self, position: Index, size: int) -> Span:
        return Span(position, size, self.end - position)


SegmentVisitor = Callable[[Sequence, Index], Any]
"""Takes a sequence, and a position in it."""


class Rows(NamedTuple):
    """A launch argument: the rows' length, and `count + 1` offsets for each row if packed.

    With `skips`, the walks over segments leave some sequences to another kernel. It holds −1 for a
    sequence that they take, and for any other the position from which they go on.
    """

    length: Index
    count: Index
    offsets: Ref | None
    has_vectors: bool = True  # Whether the kernel can gather several offsets at once.
    skips: Ref | None = None

    def for_mosaic(self) -> "Rows":
        return self._replace(has_vectors=False)

    def is_refused(self, row: Index) -> Array:
        assert self.offsets is not None
        return self.offsets[row * (self.count + 1)] < 0

    def nan_if_refused(self, row: Index, tile: Array) -> Array:
        return tile if self.offsets is None else jnp.where(self.is_refused(row), jnp.nan, tile)

    def extent(self, row: Index) -> tuple[Index, Index]:
        """The tokens of `row` that are not padding."""
        return self.offset(row, 0), self.offset(row, self.count)

    def sequence(self, row: Index, number: Index) -> Sequence:
        start, end = self.offset(row, number), self.offset(row, number + 1)
        return Sequence(row * self.count + number, start, end)

    def row_of(self, number: Index) -> Index:
        """The row of a sequence, by its number among all rows."""
        return div(number, self.count)

    def length_of(self, number: Index) -> Index:
        row = self.row_of(number)
        sequence = self.sequence(row, number - row * self.count)
        return sequence.end - sequence.start

    def parent_of(self, parents: Ref, number: Index) -> Index:
        """The number among all rows of a sequence's parent, or −1. A refused row has only roots."""
        row, parent = self.row_of(number), parents[number]
        return pick((parent < 0) | self.is_refused(row), -1, row * self.count + parent)

    def takes(self, sequence: Sequence) -> Array | bool:
        return True if self.skips is None else self.skips[sequence.number] < 0

    def after_skips(self, row: Index, position: Index, stop: Index) -> Index:
        """Moves on from a skipped sequence, until one is taken or `stop` is passed."""
        if (skips := self.skips) is None:
            return position

        def look(position: Array) -> tuple[Array, Array]:
            return position, lax.cond(
                position < stop,
                lambda: skips[self.sequence_at(row, position).number],
                lambda: jnp.int32(-1),
            )

        return lax.while_loop(lambda x: x[1] >= 0, lambda x: look(x[1]), look(position))[0]

    def sequence_at(self, row: Index, position: Index) -> Sequence:
        """The sequence that holds `position`. For padding, it is the nearest one."""
        if self.offsets is None:
            return Sequence(row, row * self.length, (row + 1) * self.length)

        def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            stride = ceil_div(high - low, _PROBES if self.has_vectors else _WAYS)
            if self.has_vectors:
                probes = jnp.minimum(low + iota((_PROBES,), 0) * stride, high - 1)
                low = jnp.max(jnp.where(self.offset(row, probes) <= position, probes, 0))
            else:
                for probe in [jnp.minimum(low + i * stride, high - 1) for i in range(1, _WAYS)]:
                    low = pick(self.offset(row, probe) <= position, probe, low)
            return low, jnp.minimum(low + stride, high)

        bounds = jnp.int32(0), jnp.int32(self.count)
        number, _ = lax.while_loop(lambda bounds: bounds[1] - bounds[0] > 1, narrow, bounds)
        return self.sequence(row, number)

    def first_segment(self, row: Index, offset: Index, segment_size: Index) -> Index:
        """Returns the start of the first segment at or after `offset` in the row.

        If there is none, it returns the end of the row's last sequence.
        """
        first, last = self.extent(row)

        def within(position: Array) -> Array:
            sequence = self.sequence_at(row, position)
            end = jnp.minimum(sequence.end, last)
            return jnp.minimum(next_boundary(sequence, position, segment_size), end)

        position = jnp.minimum(jnp.maximum(row * self.length + offset, first), last)
        return lax.cond(position < last, within, lambda x: x, position)

    def for_each_segment(
        self,
        row: Index,
        partition: Index,
        partition_size: Index,
        segment_size: Index,
        visit: SegmentVisitor,
    ) -> None:
        """Calls `visit(sequence, position)` for each segment that starts in a partition of the row.

        Without offsets, partitions and segments must be of one size.
        """
        low = row * self.length + partition * partition_size
        if self.offsets is None:
            sequence = self.sequence_at(row, low)
            pl.when(self.takes(sequence))(lambda: visit(sequence, low))
            return
        first, last = self.extent(row)
        high = jnp.minimum(low + partition_size, last)

        def step(position: Array) -> Array:
            sequence = self.sequence_at(row, position)
            position = next_boundary(sequence, position, segment_size)
            pl.when(position < jnp.minimum(sequence.end, high))(lambda: visit(sequence, position))
            return self.after_skips(row, jnp.minimum(position + segment_size, sequence.end), high)

        begin = self.after_skips(row, jnp.maximum(low, first), high)
        lax.while_loop(lambda position: position < high, step, begin)

    def chunk_at(self, row: Index, position: Index, stop: Index) -> tuple[Sequence, Index]:
        """The sequence and the start of the first chunk from `position` on that is not skipped.

        `position` starts a chunk. The result means nothing if it is not before `stop`.
        """
        position = self.after_skips(row, jnp.int32(position), stop)
        return lax.cond(
            position < stop,
            lambda: Sequence(*map(jnp.int32, self.sequence_at(row, position))),
            lambda: Sequence(position, position, position),
        ), position

    def chunks_in(
        self, row: Index, partition: Index, partition_size: Index, size: int
    ) -> tuple[tuple[Sequence, Index], Index]:
        """The first chunk that starts in a partition, and the end of the partition."""
        stop = jnp.minimum(
            row * self.length + (partition + 1) * partition_size, self.extent(row)[1]
        )
        return self.chunk_at(
            row, self.first_segment(row, partition * partition_size, size), stop
        ), stop

    def next_chunk(
        self, row: Index, sequence: Sequence, position: Index, size: int, stop: Index
    ) -> tuple[Sequence, Index]:
        return lax.cond(
            position + size < sequence.end,
            lambda: (sequence, position + size),
            lambda: self.chunk_at(row, sequence.end, stop),
        )

    def visit_boundary(
        self,
        row: Index,
        partition: Index,
        size: Index,
        visit: SegmentVisitor,
        otherwise: Any = None,
    ) -> Any:
        """Visits the boundary between two segments of one sequence, if the partition has one.

        Partitions and segments are of one size, so it has no more than one.
        """
        low = row * self.length + partition * size
        first, last = self.extent(row)

        def search() -> Any:
            sequence = self.sequence_at(row, low)
            cut = next_boundary(sequence, low, size)
            is_inside = (sequence.start < cut) & (cut < sequence.end) & self.takes(sequence)
            return lax.cond(is_inside, lambda: visit(sequence, cut), lambda: otherwise)

        return lax.cond((first <= low) & (low < last), search, lambda: otherwise)

    def fold_overlaps(
        self,
        row: Index,
        partition: Index,
        partition_size: Index,
        step: Callable[[Sequence, Index, Index, _Carry], _Carry],
        carry: _Carry,
    ) -> _Carry:
        """Runs `step(sequence, start, end, carry)` over each sequence's tokens in a partition."""
        first, last = self.extent(row)
        low = row * self.length + partition * partition_size
        high = jnp.minimum(low + partition_size, last)
        if self.offsets is None:
            return step(self.sequence_at(row, low), low, high, carry)

        def body(state: tuple[Array, _Carry]) -> tuple[Array, _Carry]:
            sequence = self.sequence_at(row, state[0])
            end = jnp.minimum(sequence.end, high)
            return end, step(sequence, state[0], end, state[1])

        return lax.while_loop(
            lambda state: state[0] < high, body, (jnp.maximum(low, first), carry)
        )[1]

    def for_each_padding(
        self,
        row: Index,
        partition: Index,
        partition_size: Index,
        size: int,
        visit: Callable[[Span], None],
    ) -> None:
        """Calls `visit(tokens)` for the padding in a partition, `size` tokens at a time."""
        if self.offsets is None:
            return
        first, last = self.extent(row)
        low = row * self.length + partition * partition_size
        high = jnp.minimum(low + partition_size, (row + 1) * self.length)

        def cover(start: Index, end: Index) -> None:
            @pl.loop(0, ceil_div(jnp.maximum(end - start, 0), size))
            def _(i: Array) -> None:
                visit(Span(start + i * size, size, end - start - i * size))

        cover(low, jnp.minimum(first, high))
        cover(jnp.maximum(last, low), high)

    def for_each_empty(
        self, row: Index, share: Index, shares: Index, visit: Callable[[Sequence], None]
    ) -> None:
        """Calls `visit(sequence)` for the empty ones in a program's share of the sequences."""
        if self.offsets is None or self.skips is not None:
            return

        @pl.loop(0, ceil_div(self.count - share + shares, shares) - 1)
        def _(i: Array) -> None:
            sequence = self.sequence(row, share + i * shares)
            pl.when(sequence.end <= sequence.start)(lambda: visit(sequence))

    def offset(self, row: Index, number: Index) -> Index:
        """Where a row's sequence starts. For number `count`, it is where the last one ends."""
        if self.offsets is None:
            return (row + number) * self.length
        offset = self.offsets[row * (self.count + 1) + number]
        return row * self.length + jnp.maximum(offset, 0)


def next_boundary(sequence: Sequence, position: Index, size: Index) -> Index:
    """The first position from `position` on that is a multiple of `size` into the sequence."""
    return sequence.start + ceil_div(position - sequence.start, size) * size


def flat_rows(length: int, offsets: Array | None, parents: Array | None = None) -> Rows:
    """The launch argument for rows of `length` tokens with `[rows, count + 1]` offsets, if any."""
    if offsets is None:
        return Rows(length, 1, None)
    count, flat = offsets.shape[1] - 1, offsets.reshape(-1)
    given = Rows(length, count, flat), *flatten(parents)
    *_, checked = launch(_check_offsets, *given, Output.like(flat), programs=len(offsets))
    return Rows(length, count, residual("offsets", checked))


def _check_offsets(rows: Rows, parents: Ref | None, out_ref: Ref) -> None:
    row = pl.program_id(0)
    first, blocks = row * (rows.count + 1), ceil_div(rows.count + 1, _CHECKED)

    def block(i: Array) -> Span:
        return Span(first + i * _CHECKED, _CHECKED, rows.count + 1 - i * _CHECKED)

    def find_faults(i: Array, faults: Array) -> Array:
        span, steps = block(i), rows.count - i * _CHECKED
        is_last = iota((_CHECKED,), 0) == steps
        own = load(rows.offsets, span)
        following = load(rows.offsets, Span(span.start + 1, _CHECKED, steps))
        is_fault = (own < 0) | (own > jnp.where(is_last, jnp.int32(rows.length), following))
        if parents is not None:
            parent = load(parents, Span(span.start - row, _CHECKED, steps))
            is_fault |= (parent < -1) | (parent >= i * _CHECKED + iota((_CHECKED,), 0))
        return faults | is_fault.astype(jnp.int32)

    faults = lax.fori_loop(0, blocks, find_faults, jnp.zeros(_CHECKED, jnp.int32))
    is_refused = jnp.max(faults) > 0

    @pl.loop(0, blocks)
    def _(i: Array) -> None:
        store(out_ref, block(i), value=jnp.where(is_refused, -1, load(rows.offsets, block(i))))


def flatten(*arrays: Array | None) -> tuple[Any, ...]:
    """Merges the batch axis of each array with the next one, of tokens or of sequences."""
    return tuple(x if x is None else x.reshape(-1, *x.shape[2:]) for x in arrays)


def unflatten(batch: int, *arrays: Array | None) -> tuple[Any, ...]:
    return tuple(x if x is None else x.reshape(batch, -1, *x.shape[1:]) for x in arrays)
