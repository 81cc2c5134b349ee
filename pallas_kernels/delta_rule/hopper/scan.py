"""The fused scan, which does the work of `triton/prepare.py` and `triton/scan.py`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.stored import Stored
from pallas_kernels.common.tiles import Span, pick, program_index
from pallas_kernels.delta_rule.common.chunks import Chunk
from pallas_kernels.delta_rule.common.cuts import Starts
from pallas_kernels.delta_rule.common.edges import Edges
from pallas_kernels.delta_rule.common.settings import Settings, Split
from pallas_kernels.delta_rule.hopper.errors import Errors, Visit
from pallas_kernels.delta_rule.hopper.pipeline import (
    SCANNER_REGISTERS,
    WARPS,
    ChunkPlace,
    Range,
    Role,
    RuleInputs,
    Shared,
    run_roles,
)
from pallas_kernels.delta_rule.hopper.prepare import prepare_range
from pallas_kernels.delta_rule.hopper.scanner import Pause, Scanner
from pallas_kernels.delta_rule.hopper.steps import State
from pallas_kernels.delta_rule.hopper.summary import piece_starts
from pallas_kernels.delta_rule.triton.scan import Written, Yield
from pallas_kernels.mosaic.moves import fill_rows
from pallas_kernels.mosaic.tiles import SIDE, unhoisted
from pallas_kernels.runtime.launch import Index, launch


def scan(
    what: Yield,
    settings: Settings,
    rows: Rows,
    split: Split,
    inputs: RuleInputs,
    edges: Edges,
    written: Written,
) -> tuple[Stored, Written]:
    starts = piece_starts(settings, rows, split, inputs, edges, reverse=what.in_reverse)
    batch = len(inputs.k) // rows.length
    if what is Yield.ERRORS:
        inputs = inputs._replace(q=None)
    return launch_scan(
        _delta_rule_fused, what, settings, rows, split, inputs, starts, edges, written, batch=batch
    )


def launch_scan(
    kernel: Callable[..., None],
    what: Yield,
    settings: Settings,
    rows: Rows,
    split: Split,
    operands: Any,
    starts: Starts | None,
    edges: Edges,
    written: Written,
    *,
    batch: int,
) -> tuple[Stored, Written]:
    """Launches a kernel that calls `run_scan`, with the programs and warps that it expects."""
    *_, edges, written = launch(
        kernel,
        *(what, settings, rows.for_mosaic(), split, operands, starts, edges, written),
        programs=_blocks(settings, split) * settings.value_heads * split.stretches * batch,
        warps=WARPS,
        mosaic=True,
    )
    return edges.stored, written


def _blocks(settings: Settings, split: Split) -> int:
    return settings.wide_blocks * (1 + split.is_narrow)


def _delta_rule_fused(
    what: Yield,
    settings: Settings,
    rows: Rows,
    split: Split,
    inputs: RuleInputs,
    starts: Starts | None,
    edges: Edges,
    written: Written,
) -> None:
    def roles(head: Index, tokens: Range, _: Index) -> Roles:
        prepare = partial(prepare_range, settings, inputs, tokens, head, written.crowded)
        return Roles(Shared.allocate(inputs), partial(Scanner, inputs=inputs), prepare)

    run_scan(what, settings, rows, split, starts, edges, written, roles)


class Roles(NamedTuple):
    """What differs between the scans for the two kinds of gate."""

    memory: Any
    make_scanner: Callable[..., Scanner]
    prepare: Role
    scanner_registers: int = SCANNER_REGISTERS


def run_scan(
    what: Yield,
    settings: Settings,
    rows: Rows,
    split: Split,
    starts: Starts | None,
    edges: Edges,
    written: Written,
    make_roles: Callable[[Index, Range, Index], Roles],
) -> None:
    """One program of a scan. `make_roles` gets its head, its tokens and its row."""
    block, head, stretch, row = program_index(
        _blocks(settings, split),
        settings.value_heads,
        split.stretches,
        program=lax.axis_index("program"),
    )
    reverse, states, (_, stored, slots) = what.in_reverse, written.states, edges
    begin, stop = (
        rows.first_segment(row, x * split.stretch, split.piece) for x in (stretch, stretch + 1)
    )

    def piece_end(position: Index) -> Index:
        return jnp.minimum(position + split.piece, rows.sequence_at(row, position).end)

    def ends(piece: ChunkPlace) -> tuple[Sequence, Array, Array]:
        """Returns the piece's sequence, and whether the scan starts and ends at its ends."""
        sequence = rows.sequence_at(row, piece.start)
        opens, closes = piece.start == sequence.start, piece.end == sequence.end
        return (sequence, closes, opens) if reverse else (sequence, opens, closes)

    tokens = Range(begin, stop, piece_end, reverse, partial(rows.after_skips, row))
    roles = make_roles(head, tokens, row)

    def destination(visit: Visit) -> None:
        if isinstance(written.tokens, Errors):
            written.tokens.visit(settings, head, visit)
        else:
            visit(written.tokens, head)

    def run(shared: Shared, half: Index) -> None:
        tile = block if split.is_narrow else 2 * block + half
        states_ref = None if states is None else states.ref
        scanner = roles.make_scanner(
            *(settings, shared, tokens, head, half, tile),
            what=what,
            destination=destination,
            states_ref=states_ref,
        )

        def enter(piece: ChunkPlace) -> State:
            sequence, opens, closes = ends(piece)
            given = partial(scanner.first_state, edges, sequence.number)
            if starts is None:
                state = given()
            else:
                place = starts.place(rows, row, piece.start, piece.end, opens)
                joined = partial(scanner.read, scanner.transposed(starts.states, place))
                state = lax.cond(starts.holds(opens, closes), joined, given)
            if states is not None:
                chunk = Chunk(settings, sequence, piece.position)
                slot, kept = states.place(chunk, reverse=reverse)
                pl.when(kept is None or kept)(lambda: scanner.keep(state, slot))
            return state

        def save(index: Index, state: State) -> None:
            scanner.write(scanner.stored(edges.order, stored.final, index), state)

        def snapshot(piece: ChunkPlace) -> tuple[Index, Index]:
            """The position of the sequence's snapshot, and its slot."""
            sequence, _, _ = ends(piece)
            tokens, index = slots.snapshot(slots.find(sequence.number))
            return sequence.start + tokens, index

        def pause(piece: ChunkPlace) -> Pause:
            position, _ = snapshot(piece)
            return Pause(position, lambda state: save(snapshot(piece)[1], state))

        def leave(piece: ChunkPlace, state: State) -> None:
            if stored.final is None:
                return
            sequence, _, closes = ends(piece)
            target, _ = slots.target(slots.find(sequence.number))
            if not slots.has_snapshots:
                pl.when(closes)(lambda: save(target, state))
                return
            position, index = snapshot(piece)
            count = pick(closes, pick(position == sequence.end, 2, 1), 0)
            pl.loop(0, count)(lambda i: unhoisted(lambda: save(pick(i == 0, target, index), state)))

        def clear(padding: Span) -> None:
            corner = padding.start, head, tile * SIDE
            fill_rows(written.tokens, corner, padding.count, nan=rows.is_refused(row))

        def pass_through(sequence: Sequence) -> None:
            state = scanner.first_state(edges, sequence.number)
            save(sequence.number, [rows.nan_if_refused(row, x) for x in state])

        scanner.run(enter, leave, pause if slots.has_snapshots else None)
        if what is not Yield.ERRORS:
            rows.for_each_padding(row, stretch, split.stretch, SIDE, clear)
        if stored.final is not None:
            rows.for_each_empty(row, stretch, split.stretches, pass_through)

    def run_first(shared: Shared, half: Index) -> None:
        pl.when(half == 0)(lambda: run(shared, half))

    run_roles(
        roles.memory, run_first if split.is_narrow else run, roles.prepare, roles.scanner_registers
    )
