"""One program of a scan: its tokens, and where its states come from and go to."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, pick, program_index
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.hopper.consumer import Consumer, Snapshot
from pallas_kernels.delta_rule.scan.hopper.pipeline import (
    CONSUMER_REGISTERS,
    WARPS,
    ChunkPlace,
    TokenRange,
    run_roles,
)
from pallas_kernels.delta_rule.scan.hopper.steps import Recurrence, State
from pallas_kernels.delta_rule.scan.job import Scan, ScanMode
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.mosaic.moves import fill_rows
from pallas_kernels.mosaic.registers import unhoisted
from pallas_kernels.mosaic.tiles import to_bfloat16
from pallas_kernels.runtime.launch import Index, Ref, launch
from pallas_kernels.runtime.mosaic import either

Jobs = list[tuple[Scan, Ref]]
"""Each scan with its v or dO."""

ScanRole = Callable[["Program", Ref, Any, Index], None]
"""Also takes the scan's values, the ring, and the warpgroup's number among those of its role."""


class Program(NamedTuple):
    settings: Settings
    rows: Rows
    scan: Scan
    block: Index
    head: Index
    partition: Index
    row: Index
    tokens: TokenRange

    @classmethod
    def of(cls, settings: Settings, rows: Rows, scan: Scan, number: Index) -> "Program":
        schedule = scan.schedule
        block, head, partition, row = program_index(
            scan.blocks(settings), settings.value_heads, schedule.partitions, program=number
        )
        begin, stop = (
            rows.first_segment(row, x * schedule.partition_size, schedule.split_size)
            for x in (partition, partition + 1)
        )

        def split_end(position: Index) -> Index:
            return jnp.minimum(position + schedule.split_size, rows.sequence_at(row, position).end)

        tokens = TokenRange(
            begin, stop, split_end, scan.mode.in_reverse, partial(rows.after_skips, row)
        )
        return cls(settings, rows, scan, block, head, partition, row, tokens)

    def run(self, recurrence: Recurrence, half: Index) -> None:
        """The work of a consumer warpgroup."""
        rows, row, mode, schedule = self.rows, self.row, self.scan.mode, self.scan.schedule
        state_io, written = self.scan.state_io, self.scan.written
        tile = self.block if schedule.is_narrow else 2 * self.block + half
        consumer = Consumer(self.settings, recurrence, self.tokens, self.head, half, tile)
        states = None if written.states is None else written.states.ref
        consumer = consumer._replace(mode=mode, destination=written.tokens, states_ref=states)

        def clear(padding: Span) -> None:
            corner = padding.start, self.head, tile * SIDE
            fill_rows(written.tokens, corner, padding.count, nan=rows.is_refused(row))

        def pass_through(sequence: Sequence) -> None:
            state = consumer.first_state(state_io, sequence.number)
            self._save(consumer, sequence.number, [rows.nan_if_refused(row, x) for x in state])

        snapshot = partial(self._snapshot, consumer) if state_io.slots.has_snapshots else None
        consumer.run(partial(self._enter, consumer), partial(self._leave, consumer), snapshot)
        if mode is not ScanMode.ERRORS:
            rows.for_each_padding(row, self.partition, schedule.partition_size, SIDE, clear)
        if state_io.buffers.final is not None:
            rows.for_each_empty(row, self.partition, schedule.partitions, pass_through)

    def _ends(self, split: ChunkPlace) -> tuple[Sequence, Array, Array]:
        """Returns the split's sequence, and whether the scan starts and ends at its ends."""
        sequence = self.rows.sequence_at(self.row, split.start)
        opens, closes = split.start == sequence.start, split.end == sequence.end
        return (sequence, closes, opens) if self.tokens.reverse else (sequence, opens, closes)

    def _enter(self, consumer: Consumer, split: ChunkPlace) -> State:
        (sequence, opens, closes), starts = self._ends(split), self.scan.starts
        given = partial(consumer.first_state, self.scan.state_io, sequence.number)
        if starts is None:
            state = given()
        else:
            place = starts.place(self.rows, self.row, split.start, split.end, opens)
            joined = partial(consumer.read, consumer.transposed(starts.states, place))
            state = lax.cond(starts.holds(opens, closes), joined, given)
        if (states := self.scan.written.states) is not None:
            skipped = (split.position - split.start) & -self.settings.stride
            chunk = Chunk(self.settings, sequence, split.start + skipped)
            entry, kept = states.place(chunk, reverse=self.tokens.reverse)
            pl.when(kept is None or kept)(
                lambda: consumer.keep(list(map(to_bfloat16, state)), entry)
            )
        return state

    def _save(self, consumer: Consumer, index: Index, state: State) -> None:
        state_io = self.scan.state_io
        consumer.write(consumer.buffers(state_io.order, state_io.buffers.final, index), state)

    def _snapshot_place(self, split: ChunkPlace) -> tuple[Index, Index]:
        """The position of the sequence's snapshot, and its slot."""
        (sequence, _, _), slots = self._ends(split), self.scan.state_io.slots
        tokens, index = slots.snapshot(slots.find(sequence.number))
        return sequence.start + tokens, index

    def _snapshot(self, consumer: Consumer, split: ChunkPlace) -> Snapshot:
        position, _ = self._snapshot_place(split)
        return Snapshot(
            position, lambda state: self._save(consumer, self._snapshot_place(split)[1], state)
        )

    def _leave(self, consumer: Consumer, split: ChunkPlace, state: State) -> None:
        slots, save = self.scan.state_io.slots, partial(self._save, consumer)
        if self.scan.state_io.buffers.final is None:
            return
        sequence, _, closes = self._ends(split)
        target, _ = slots.target(slots.find(sequence.number))
        if not slots.has_snapshots:
            pl.when(closes)(lambda: save(target, state))
            return
        position, index = self._snapshot_place(split)
        if not self.scan.state_io.writes_final:
            pl.when(closes & (position == sequence.end))(
                lambda: unhoisted(lambda: save(index, state))
            )
            return
        count = pick(closes, pick(position == sequence.end, 2, 1), 0)
        pl.loop(0, count)(lambda i: unhoisted(lambda: save(pick(i == 0, target, index), state)))


def launch_scans(
    kernel: Callable[..., None], settings: Settings, rows: Rows, inputs: Any, jobs: Jobs
) -> list[Scan]:
    """One launch for one scan, or for two, each of which may leave half of the card idle."""
    programs = sum(scan.programs(settings) for scan, _ in jobs)
    *_, jobs = launch(
        kernel,
        settings,
        rows.for_mosaic(),
        inputs,
        jobs,
        programs=programs,
        warps=WARPS,
        mosaic=True,
    )
    return [scan for scan, _ in jobs]


def run_scans(
    settings: Settings,
    rows: Rows,
    jobs: Jobs,
    ring: Any,
    roles: tuple[ScanRole, ScanRole],
    consumer_registers: int = CONSUMER_REGISTERS,
) -> None:
    """The body of such a kernel. The first scan has the first programs."""
    number, first = lax.axis_index("program"), jobs[0][0].programs(settings)

    def run(role: ScanRole, ring: Any, index: Index) -> None:
        def take(scan: Scan, values: Ref, before: Index) -> None:
            role(Program.of(settings, rows, scan, number - before), values, ring, index)

        branches = [partial(take, *job, x) for job, x in zip(jobs, (0, first), strict=False)]
        either(number < first, *branches) if len(jobs) > 1 else branches[0]()

    run_roles(ring, partial(run, roles[0]), partial(run, roles[1]), consumer_registers)
