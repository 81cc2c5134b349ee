"""The scans: a program walks the chunks of a split, with a block of the state in registers.

The forward pass needs one scan, which writes O and no state. The backward pass needs two, which
write the states with E, and the states' gradients with dV.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, ceil_div, load, pick, program_index, store
from pallas_kernels.delta_rule.common.states import StateTile
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.job import Scan, ScanMode
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.delta_rule.scan.triton.steps import Operands, Step, take_steps
from pallas_kernels.runtime.launch import Index, launch


def scan(settings: Settings, rows: Rows, operands: Operands, job: Scan) -> Scan:
    programs = settings.value_blocks * settings.value_heads * job.schedule.partitions * job.batch
    job = job._replace(batch=None)  # The kernel has no use for it.
    return launch(
        _delta_rule_scan,
        settings,
        rows,
        operands,
        job,
        programs=programs,
        warps=settings.scan_warps,
        stages=settings.scan_stages,
        same_bits=settings.invariant,
    )[-1]


def _delta_rule_scan(settings: Settings, rows: Rows, operands: Operands, job: Scan) -> None:
    mode, schedule, starts = job.mode, job.schedule, job.starts
    state_io, written = job.state_io, job.written
    value_block, head, partition, row = program_index(
        settings.value_blocks, settings.value_heads, schedule.partitions
    )
    size, keys, columns = settings.chunk, settings.keys, settings.values(value_block)
    reverse, buffers, slots = mode.in_reverse, state_io.buffers, state_io.slots
    tile = StateTile(state_io.order, head, keys, columns, transposed=True)

    def take_step(step: Step, state: Array) -> Array:
        if written.states is not None:
            entry, kept = written.states.place(step.chunk, reverse=reverse)
            store(written.states.ref, entry, head, columns, keys, value=state, where=kept)
        following, result = step.backward_step(state) if reverse else step.forward_step(state)
        result = step.output(state, result) if mode is ScanMode.OUTPUT else result
        result = result.astype(written.tokens.dtype).T
        store(written.tokens, step.chunk.tokens, head, columns, value=result)
        return following

    def scan_tokens(sequence: Sequence, start: Index, end: Index, state: Array) -> Array:
        steps = ceil_div(end - start, size)

        def chunk_at(i: Array) -> Chunk:
            return Chunk(settings, sequence, start + (steps - 1 - i if reverse else i) * size)

        return take_steps(settings, operands, head, columns, chunk_at, steps, take_step, state)

    def scan_with_snapshot(sequence: Sequence, start: Index, end: Index, state: Array) -> Array:
        """Scans up to the snapshot and then on, in a loop so that the steps are compiled once."""
        tokens, index = slots.snapshot(slots.find(sequence.number))
        is_here = (start < sequence.start + tokens) & (sequence.start + tokens <= end)
        middle = pick(is_here, sequence.start + tokens, start)

        def half(i: Array, state: Array) -> Array:
            bounds = pick(i == 0, start, middle), pick(i == 0, middle, end)
            state = scan_tokens(sequence, *bounds, state)
            tile.write(buffers.final, index, state, where=i == 0)
            return state

        return lax.fori_loop(pick(is_here, 0, 1), 2, half, state)

    def scan_split(sequence: Sequence, start: Index) -> None:
        end = jnp.minimum(start + schedule.split_size, sequence.end)
        opens, closes = start == sequence.start, end == sequence.end
        if reverse:
            opens, closes = closes, opens
        if starts is None:
            state = state_io.first(tile, sequence.number)
        else:
            place, holds = starts.place(rows, row, start, end, opens), starts.holds(opens, closes)
            state = state_io.first(tile, sequence.number, where=~holds)
            state += load(starts.states, place, head, columns, keys, where=holds)
        run = scan_with_snapshot if slots.has_snapshots else scan_tokens
        state = run(sequence, start, end, state)
        if state_io.writes_final:
            index, _ = slots.target(slots.find(sequence.number))
            tile.write(buffers.final, index, state, where=closes)

    def clear(tokens: Span) -> None:
        blank = rows.nan_if_refused(row, jnp.zeros((size, columns.size)))
        store(written.tokens, tokens, head, columns, value=blank)

    def pass_through(sequence: Sequence) -> None:
        state = rows.nan_if_refused(row, state_io.first(tile, sequence.number))
        tile.write(buffers.final, sequence.number, state)

    rows.for_each_segment(row, partition, schedule.partition_size, schedule.split_size, scan_split)
    rows.for_each_padding(row, partition, schedule.partition_size, size, clear)
    if buffers.final is not None:
        rows.for_each_empty(row, partition, schedule.partitions, pass_through)
