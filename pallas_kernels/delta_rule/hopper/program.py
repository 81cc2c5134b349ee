"""One program of a scan: its tokens, and where its states come from and go to."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, pick, program_index
from pallas_kernels.delta_rule.common.chunks import Chunk
from pallas_kernels.delta_rule.common.cuts import Starts
from pallas_kernels.delta_rule.common.edges import Edges
from pallas_kernels.delta_rule.common.settings import Settings, Split
from pallas_kernels.delta_rule.hopper.errors import Errors, Visit
from pallas_kernels.delta_rule.hopper.pipeline import ChunkPlace, Range
from pallas_kernels.delta_rule.hopper.scanner import Pause, Scanner
from pallas_kernels.delta_rule.hopper.steps import State
from pallas_kernels.delta_rule.triton.scan import Written, Yield
from pallas_kernels.mosaic.moves import fill_rows
from pallas_kernels.mosaic.tiles import SIDE, unhoisted
from pallas_kernels.runtime.launch import Index


class Scan(NamedTuple):
    """A launch argument: a scan of all rows."""

    what: Yield
    batch: Index
    split: Split
    starts: Starts | None
    edges: Edges
    written: Written

    def blocks(self, settings: Settings) -> int:
        return settings.wide_blocks * (1 + self.split.is_narrow)

    def programs(self, settings: Settings) -> Index:
        return self.blocks(settings) * settings.value_heads * self.split.stretches * self.batch


class Program(NamedTuple):
    settings: Settings
    rows: Rows
    scan: Scan
    block: Index
    head: Index
    stretch: Index
    row: Index
    tokens: Range

    @classmethod
    def of(cls, settings: Settings, rows: Rows, scan: Scan, number: Index) -> "Program":
        split = scan.split
        block, head, stretch, row = program_index(
            scan.blocks(settings), settings.value_heads, split.stretches, program=number
        )
        begin, stop = (
            rows.first_segment(row, x * split.stretch, split.piece) for x in (stretch, stretch + 1)
        )

        def piece_end(position: Index) -> Index:
            return jnp.minimum(position + split.piece, rows.sequence_at(row, position).end)

        tokens = Range(begin, stop, piece_end, scan.what.in_reverse, partial(rows.after_skips, row))
        return cls(settings, rows, scan, block, head, stretch, row, tokens)

    def run(self, make_scanner: Callable[..., Scanner], shared: Any, half: Index) -> None:
        """The work of a scanning warpgroup."""
        rows, row, (what, _, split, _, edges, written) = self.rows, self.row, self.scan
        tile = self.block if split.is_narrow else 2 * self.block + half
        scanner = make_scanner(
            *(self.settings, shared, self.tokens, self.head, half, tile),
            what=what,
            destination=self._destination,
            states_ref=None if written.states is None else written.states.ref,
        )

        def clear(padding: Span) -> None:
            corner = padding.start, self.head, tile * SIDE
            fill_rows(written.tokens, corner, padding.count, nan=rows.is_refused(row))

        def pass_through(sequence: Sequence) -> None:
            state = scanner.first_state(edges, sequence.number)
            self._save(scanner, sequence.number, [rows.nan_if_refused(row, x) for x in state])

        pause = partial(self._pause, scanner) if edges.slots.has_snapshots else None
        scanner.run(partial(self._enter, scanner), partial(self._leave, scanner), pause)
        if what is not Yield.ERRORS:
            rows.for_each_padding(row, self.stretch, split.stretch, SIDE, clear)
        if edges.stored.final is not None:
            rows.for_each_empty(row, self.stretch, split.stretches, pass_through)

    def _ends(self, piece: ChunkPlace) -> tuple[Sequence, Array, Array]:
        """Returns the piece's sequence, and whether the scan starts and ends at its ends."""
        sequence = self.rows.sequence_at(self.row, piece.start)
        opens, closes = piece.start == sequence.start, piece.end == sequence.end
        return (sequence, closes, opens) if self.tokens.reverse else (sequence, opens, closes)

    def _destination(self, visit: Visit) -> None:
        if isinstance(array := self.scan.written.tokens, Errors):
            array.visit(self.settings, self.head, visit)
        else:
            visit(array, self.head)

    def _enter(self, scanner: Scanner, piece: ChunkPlace) -> State:
        (sequence, opens, closes), starts = self._ends(piece), self.scan.starts
        given = partial(scanner.first_state, self.scan.edges, sequence.number)
        if starts is None:
            state = given()
        else:
            place = starts.place(self.rows, self.row, piece.start, piece.end, opens)
            joined = partial(scanner.read, scanner.transposed(starts.states, place))
            state = lax.cond(starts.holds(opens, closes), joined, given)
        if (states := self.scan.written.states) is not None:
            chunk = Chunk(self.settings, sequence, piece.position)
            slot, kept = states.place(chunk, reverse=self.tokens.reverse)
            pl.when(kept is None or kept)(lambda: scanner.keep(state, slot))
        return state

    def _save(self, scanner: Scanner, index: Index, state: State) -> None:
        order, stored, _ = self.scan.edges
        scanner.write(scanner.stored(order, stored.final, index), state)

    def _snapshot(self, piece: ChunkPlace) -> tuple[Index, Index]:
        """The position of the sequence's snapshot, and its slot."""
        (sequence, _, _), slots = self._ends(piece), self.scan.edges.slots
        tokens, index = slots.snapshot(slots.find(sequence.number))
        return sequence.start + tokens, index

    def _pause(self, scanner: Scanner, piece: ChunkPlace) -> Pause:
        position, _ = self._snapshot(piece)
        return Pause(position, lambda state: self._save(scanner, self._snapshot(piece)[1], state))

    def _leave(self, scanner: Scanner, piece: ChunkPlace, state: State) -> None:
        (_, stored, slots), save = self.scan.edges, partial(self._save, scanner)
        if stored.final is None:
            return
        sequence, _, closes = self._ends(piece)
        target, _ = slots.target(slots.find(sequence.number))
        if not slots.has_snapshots:
            pl.when(closes)(lambda: save(target, state))
            return
        position, index = self._snapshot(piece)
        count = pick(closes, pick(position == sequence.end, 2, 1), 0)
        pl.loop(0, count)(lambda i: unhoisted(lambda: save(pick(i == 0, target, index), state)))
