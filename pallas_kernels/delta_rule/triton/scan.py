"""The scans: a program walks the chunks of a piece, with a block of the state in registers.

The forward pass needs one scan, which writes O and no state. The backward pass needs two, which
write the states with E, and the states' gradients with dV.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.stored import Stored
from pallas_kernels.common.tiles import Span, ceil_div, load, pick, program_index, store
from pallas_kernels.delta_rule.common.backward import Ends
from pallas_kernels.delta_rule.common.chunks import Chunk, ScanResults, States
from pallas_kernels.delta_rule.common.cuts import Starts
from pallas_kernels.delta_rule.common.edges import Edges, StateTile
from pallas_kernels.delta_rule.common.settings import Settings, Split
from pallas_kernels.delta_rule.triton.steps import take_steps
from pallas_kernels.delta_rule.triton.summary import piece_starts
from pallas_kernels.runtime.launch import Index, Output, Ref, launch


class Yield(enum.Enum):
    """What a scan writes for each token."""

    OUTPUT = enum.auto()
    ERRORS = enum.auto()
    VALUE_GRADIENT = enum.auto()

    @property
    def in_reverse(self) -> bool:
        return self is Yield.VALUE_GRADIENT


class Written(NamedTuple):
    """A launch argument: what a scan writes."""

    tokens: Ref  # [tokens, Hv, V]
    states: States | None = None
    crowded: Ref | None = None  # From Hopper's scan, at each chunk's first token: [tokens, Hv].


def scan(
    what: Yield,
    settings: Settings,
    rows: Rows,
    split: Split,
    operands: Any,
    edges: Edges,
    written: Written,
) -> tuple[Stored, Written]:
    starts = piece_starts(settings, rows, split, operands, edges, reverse=what.in_reverse)
    batch = len(operands.values) // rows.length
    *_, edges, written = launch(
        _delta_rule_scan,
        *(what, settings, rows, split, operands, starts, edges, written),
        programs=settings.value_blocks * settings.value_heads * split.stretches * batch,
        warps=settings.scan_warps,
        stages=settings.scan_stages,
    )
    return edges.stored, written


def scan_both_ways(
    settings: Settings,
    rows: Rows,
    split: Split,
    operands: Any,
    d_out: Array,
    ends: Ends,
    scan: Callable[..., tuple[Stored, Written]] = scan,
    errors_dtype: Any = None,
) -> tuple[ScanResults, Stored]:
    """The scans of a backward pass, and the initial state's gradient."""

    def run(what: Yield, own: Any, edges: Edges, dtype: Any) -> tuple[Stored, Written]:
        states = States.outputs(settings, len(d_out), edges.stored.initial)
        written = Written(Output(d_out.shape, dtype), states)
        return scan(what, settings, rows, split, own, edges, written)

    _, (errors, states, _) = run(
        Yield.ERRORS, operands, ends.forward, errors_dtype or settings.product.dtype
    )
    operands = operands._replace(values=d_out)
    stored, (dv, d_states, _) = run(Yield.VALUE_GRADIENT, operands, ends.reverse, d_out.dtype)
    assert states is not None and d_states is not None
    return ScanResults(d_out, errors, dv, states, d_states), stored


def _delta_rule_scan(
    what: Yield,
    settings: Settings,
    rows: Rows,
    split: Split,
    operands: Any,
    starts: Starts | None,
    edges: Edges,
    written: Written,
) -> None:
    value_block, head, stretch, row = program_index(
        settings.value_blocks, settings.value_heads, split.stretches
    )
    size, keys, columns = settings.chunk, settings.keys, settings.values(value_block)
    reverse, (order, stored, slots) = what.in_reverse, edges
    tile = StateTile(order, head, keys, columns, transposed=True)

    def take_step(step: Any, state: Array) -> Array:
        if written.states is not None:
            slot, kept = written.states.place(step.chunk, reverse=reverse)
            store(written.states.ref, slot, head, columns, keys, value=state, where=kept)
        following, result = step.retreat(state) if reverse else step.advance(state)
        result = step.output(state, result) if what is Yield.OUTPUT else result
        result = result.astype(written.tokens.dtype).T
        store(written.tokens, step.chunk.tokens, head, columns, value=result)
        return following

    def scan_tokens(sequence: Sequence, start: Index, end: Index, state: Array) -> Array:
        steps = ceil_div(end - start, size)

        def chunk_at(i: Array) -> Chunk:
            return Chunk(settings, sequence, start + (steps - 1 - i if reverse else i) * size)

        return take_steps(operands, head, columns, chunk_at, steps, take_step, state)

    def scan_with_snapshot(sequence: Sequence, start: Index, end: Index, state: Array) -> Array:
        """Scans up to the snapshot and then on, in a loop so that the steps are compiled once."""
        tokens, index = slots.snapshot(slots.find(sequence.number))
        is_here = (start < sequence.start + tokens) & (sequence.start + tokens <= end)
        middle = pick(is_here, sequence.start + tokens, start)

        def half(i: Array, state: Array) -> Array:
            bounds = pick(i == 0, start, middle), pick(i == 0, middle, end)
            state = scan_tokens(sequence, *bounds, state)
            tile.write(stored.final, index, state, where=i == 0)
            return state

        return lax.fori_loop(pick(is_here, 0, 1), 2, half, state)

    def scan_piece(sequence: Sequence, start: Index) -> None:
        end = jnp.minimum(start + split.piece, sequence.end)
        opens, closes = start == sequence.start, end == sequence.end
        if reverse:
            opens, closes = closes, opens
        if starts is None:
            state = edges.first(tile, sequence.number)
        else:
            place, holds = starts.place(rows, row, start, end, opens), starts.holds(opens, closes)
            state = edges.first(tile, sequence.number, where=~holds)
            state += load(starts.states, place, head, columns, keys, where=holds)
        run = scan_with_snapshot if slots.has_snapshots else scan_tokens
        state = run(sequence, start, end, state)
        if stored.final is not None:
            index, _ = slots.target(slots.find(sequence.number))
            tile.write(stored.final, index, state, where=closes)

    def clear(tokens: Span) -> None:
        blank = rows.nan_if_refused(row, jnp.zeros((size, columns.size)))
        store(written.tokens, tokens, head, columns, value=blank)

    def pass_through(sequence: Sequence) -> None:
        state = rows.nan_if_refused(row, edges.first(tile, sequence.number))
        tile.write(stored.final, sequence.number, state)

    rows.for_each_segment(row, stretch, split.stretch, split.piece, scan_piece)
    rows.for_each_padding(row, stretch, split.stretch, size, clear)
    if stored.final is not None:
        rows.for_each_empty(row, stretch, split.stretches, pass_through)
