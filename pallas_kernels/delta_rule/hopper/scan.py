"""The fused scan, which does the work of `triton/prepare.py` and `triton/scan.py`."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, div, program_index
from pallas_kernels.delta_rule.common.chunks import Chunk
from pallas_kernels.delta_rule.common.settings import Settings, Split
from pallas_kernels.delta_rule.hopper.errors import Errors, Visit
from pallas_kernels.delta_rule.hopper.pipeline import (
    HALVES,
    WARPS,
    ChunkPlace,
    Range,
    RuleInputs,
    Shared,
    run_roles,
)
from pallas_kernels.delta_rule.hopper.prepare import prepare_range
from pallas_kernels.delta_rule.hopper.scanner import Scanner
from pallas_kernels.delta_rule.hopper.steps import State
from pallas_kernels.delta_rule.hopper.summary import piece_starts
from pallas_kernels.delta_rule.triton.scan import Starts, Written, Yield
from pallas_kernels.mosaic.moves import fill_rows
from pallas_kernels.mosaic.tiles import SIDE, zeros
from pallas_kernels.runtime.launch import Index, launch


def scan(
    what: Yield,
    settings: Settings,
    rows: Rows,
    split: Split,
    inputs: RuleInputs,
    given: Array | None,
    written: Written,
) -> Written:
    """Scans from the states given for the sequences."""
    starts = piece_starts(settings, rows, split, inputs, given, reverse=what.in_reverse)
    *_, written = launch(
        _delta_rule_fused,
        *(what, settings, rows.for_mosaic(), split),
        inputs._replace(q=None) if what is Yield.ERRORS else inputs,
        starts,
        written,
        programs=settings.value_heads * split.stretches * (inputs.k.shape[0] // rows.length),
        warps=WARPS,
        mosaic=True,
    )
    return written


def _delta_rule_fused(
    what: Yield,
    settings: Settings,
    rows: Rows,
    split: Split,
    inputs: RuleInputs,
    starts: Starts,
    written: Written,
) -> None:
    head, stretch, row = program_index(
        settings.value_heads, split.stretches, program=lax.axis_index("program")
    )
    reverse, states = what.in_reverse, written.states
    begin, stop = (
        rows.first_segment(row, x * split.stretch, split.piece) for x in (stretch, stretch + 1)
    )

    def piece_end(position: Index) -> Index:
        return jnp.minimum(position + split.piece, rows.sequence_at(row, position).end)

    def edges(piece: ChunkPlace) -> tuple[Sequence, Array, Array]:
        """Returns the piece's sequence, and whether the scan starts and ends at its ends."""
        sequence = rows.sequence_at(row, piece.start)
        opens, closes = piece.start == sequence.start, piece.end == sequence.end
        return (sequence, closes, opens) if reverse else (sequence, opens, closes)

    tokens = Range(begin, stop, piece_end, reverse)

    def destination(visit: Visit) -> None:
        if isinstance(written.tokens, Errors):
            written.tokens.visit(settings, head, visit)
        else:
            visit(written.tokens, head)

    def run(shared: Shared, half: Index) -> None:
        states_ref = None if states is None else states.ref
        scanner = Scanner(
            *(settings, shared, tokens, head, half, inputs),
            what=what,
            destination=destination,
            states_ref=states_ref,
        )

        def given(sequence: Sequence) -> State:
            if starts.given is None:
                return [zeros() for _ in HALVES]
            return scanner.read(starts.given, sequence.number, keys_first=True)

        def enter(piece: ChunkPlace) -> State:
            sequence, opens, _ = edges(piece)
            if starts.joined is None:
                state = given(sequence)
            else:
                cut = div(piece.end if reverse else piece.start, split.piece)
                joined = partial(scanner.read, starts.joined, cut, keys_first=False)
                state = lax.cond(opens, lambda: given(sequence), joined)
            if states is not None:
                chunk = Chunk(settings, sequence, piece.position)
                slot, kept = states.place(chunk, reverse=reverse)
                pl.when(kept is None or kept)(lambda: scanner.keep(state, slot))
            return state

        def save(sequence: Sequence, state: State) -> None:
            scanner.write(state, written.last, sequence.number, keys_first=True)

        def leave(piece: ChunkPlace, state: State) -> None:
            if written.last is not None:
                sequence, _, closes = edges(piece)
                pl.when(closes)(lambda: save(sequence, state))

        def clear(padding: Span) -> None:
            corner = padding.start, head, half * SIDE
            fill_rows(written.tokens, corner, padding.count, nan=rows.is_refused(row))

        def pass_through(sequence: Sequence) -> None:
            save(sequence, [rows.nan_if_refused(row, tile) for tile in given(sequence)])

        scanner.run(enter, leave)
        if what is not Yield.ERRORS:
            rows.for_each_padding(row, stretch, split.stretch, SIDE, clear)
        if written.last is not None:
            rows.for_each_empty(row, stretch, split.stretches, pass_through)

    run_roles(inputs, run, partial(prepare_range, settings, inputs, tokens, head, written.crowded))
