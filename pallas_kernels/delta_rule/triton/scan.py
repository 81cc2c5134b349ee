"""The scans: a program walks the chunks of a piece, with a block of the state in registers.

The forward pass needs one scan, which writes O and no state. The backward pass needs two, which
write the states with E, and the states' gradients with dV.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, ceil_div, div, load, load_float, program_index, store
from pallas_kernels.delta_rule.common.chunks import Chunk, States
from pallas_kernels.delta_rule.common.settings import Settings, Split
from pallas_kernels.delta_rule.triton.steps import Operands, Step, take_steps
from pallas_kernels.runtime.launch import Index, Ref, launch


class Yield(enum.Enum):
    """What a scan writes for each token."""

    OUTPUT = enum.auto()
    ERRORS = enum.auto()
    VALUE_GRADIENT = enum.auto()

    @property
    def in_reverse(self) -> bool:
        return self is Yield.VALUE_GRADIENT


class Starts(NamedTuple):
    """A launch argument: the states that pieces start from. What is None is 0."""

    given: Ref | None  # At the sequences' edges: [sequences, Hv, K, V].
    joined: Ref | None  # At the cuts between pieces, transposed: [cuts, Hv, V, K].


class Written(NamedTuple):
    """A launch argument: what a scan writes."""

    tokens: Ref  # [tokens, Hv, V]
    last: Ref | None  # The state after a sequence's last step: [sequences, Hv, K, V].
    states: States | None
    crowded: Ref | None = None  # From Hopper's scan, at each chunk's first token: [tokens, Hv].


def scan(
    what: Yield,
    settings: Settings,
    rows: Rows,
    split: Split,
    operands: Operands,
    starts: Starts,
    written: Written,
) -> Written:
    batch = operands.k.shape[0] // rows.length
    *_, written = launch(
        _delta_rule_scan,
        what,
        settings,
        rows,
        split,
        operands,
        starts,
        written,
        programs=settings.value_blocks * settings.value_heads * split.stretches * batch,
        stages=settings.scan_stages,
    )
    return written


def _delta_rule_scan(
    what: Yield,
    settings: Settings,
    rows: Rows,
    split: Split,
    operands: Operands,
    starts: Starts,
    written: Written,
) -> None:
    value_block, head, stretch, row = program_index(
        settings.value_blocks, settings.value_heads, split.stretches
    )
    size, keys, columns = settings.chunk, settings.keys, settings.values(value_block)
    reverse = what.in_reverse

    def take_step(step: Step, state: Array) -> Array:
        if written.states is not None:
            slot, kept = written.states.place(step.chunk, reverse=reverse)
            store(written.states.ref, slot, head, columns, keys, value=state, where=kept)
        following, result = step.retreat(state) if reverse else step.advance(state)
        step.write(written.tokens, step.output(state, result) if what is Yield.OUTPUT else result)
        return following

    def scan_piece(sequence: Sequence, start: Index) -> None:
        end = jnp.minimum(start + split.piece, sequence.end)
        opens, closes = start == sequence.start, end == sequence.end
        if reverse:
            opens, closes = closes, opens
        state = given_state(settings, starts.given, sequence.number, head, columns, where=opens)
        if starts.joined is not None:
            cut = div(end if reverse else start, split.piece)
            state += load(starts.joined, cut, head, columns, keys, where=~opens)
        steps = ceil_div(end - start, size)

        def chunk_at(i: Array) -> Chunk:
            return Chunk(settings, sequence, start + (steps - 1 - i if reverse else i) * size)

        state = take_steps(operands, head, columns, chunk_at, steps, take_step, state)
        if written.last is not None:
            store(written.last, sequence.number, head, keys, columns, value=state.T, where=closes)

    def clear(tokens: Span) -> None:
        blank = rows.nan_if_refused(row, jnp.zeros((size, columns.size)))
        store(written.tokens, tokens, head, columns, value=blank)

    def pass_through(sequence: Sequence) -> None:
        state = given_state(settings, starts.given, sequence.number, head, columns)
        state = rows.nan_if_refused(row, state.T)
        store(written.last, sequence.number, head, keys, columns, value=state)

    rows.for_each_segment(row, stretch, split.stretch, split.piece, scan_piece)
    rows.for_each_padding(row, stretch, split.stretch, size, clear)
    if written.last is not None:
        rows.for_each_empty(row, stretch, split.stretches, pass_through)


def given_state(
    settings: Settings,
    ref: Ref | None,
    number: Index,
    head: Index,
    columns: Span,
    where: Array | None = None,
) -> Array:
    """Columns of the caller's state for a sequence, transposed and in float32."""
    if ref is None:
        return jnp.zeros((columns.size, settings.key_tile), jnp.float32)
    return load_float(ref, number, head, settings.keys, columns, where=where).T
