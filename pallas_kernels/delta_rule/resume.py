"""Resumable states, with which a sequence gets the same bits wherever its calls are split.

A token's bits depend on the state that enters its chunk, and on the chunk's tokens before it. So a
resumable state holds the state at the last multiple of 64 tokens, and the *pending* tokens since.
For a head, in float32, that is

    S [K, V]      k [64, K]      v [64, V]      g [64, 1 or K]      beta [64]

and beta's last place, which no token takes, holds their number. A call puts each sequence's pending
tokens before its new ones in one *extended* row, and scans that. A snapshot gives the next state.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.slots import SlotIndices, Slots
from pallas_kernels.common.state_buffers import StateBuffers
from pallas_kernels.common.tiles import (
    Span,
    all_of,
    block,
    ceil_div,
    div,
    iota,
    load,
    load_float,
    pick,
    program_index,
    store,
    sync_threads,
)
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.states import PENDING, StateIO
from pallas_kernels.delta_rule.scan.settings import Problem
from pallas_kernels.runtime.launch import Index, InPlace, Output, Ref, launch

_PLANNED = 256  # Sequences that are read at a time.
_COPIED = 1024  # Numbers that are copied at a time.
_TOKENS, _COLUMNS = 16, 128  # Of pending tokens, likewise.

RunScan = Callable[[Problem, StateIO, Ref], tuple[Array, StateBuffers]]


class _Plan(NamedTuple):
    """A launch argument: an entry for each sequence of all rows."""

    offsets: Ref  # In the extended row, with one more entry.
    pending: Ref  # How many tokens it brings.
    boundaries: list[Ref]  # Its last multiple of 64, and that before its snapshot. −1 for 0.
    numbers: Ref  # This and the next are constants for the scan's tables.
    skips: Ref


def resume(scan: RunScan, problem: Problem, io: StateIO, out: Ref) -> tuple[Array, StateBuffers]:
    """`scan` for resumable states."""
    rows, tokens, slots, given = problem.rows, problem.tokens, io.slots, io.for_reading()
    count, heads, total = problem.batch * rows.count, problem.settings.value_heads, len(tokens.v)
    table, length = Output((count,), jnp.int32), total + (PENDING - 1) * count
    boundaries = [table] * (1 + slots.has_snapshots)
    plan = _Plan(Output((count + 1,), jnp.int32), table, boundaries, table, table)
    *_, plan = launch(_delta_rule_plan_resumption, rows, given, count, plan, programs=1)

    new = [x.reshape(total, -1) for x in _arrays(tokens)]
    blank = [Output((length, x.shape[1]), x.dtype) for x in new]
    *_, flat = launch(_delta_rule_extend, rows, slots, plan, new, blank, programs=total)
    by_head = [
        x.reshape(length, y.shape[1], -1) for x, y in zip(flat, _arrays(tokens), strict=True)
    ]
    if given.buffers.source is not None:
        arrays = list(map(InPlace, by_head))
        *_, by_head = launch(_delta_rule_restore, given, plan, arrays, programs=count * heads)
    q, k, v, g, beta = (
        x.reshape(-1, *y.shape[1:]) for x, y in zip(by_head, _arrays(tokens), strict=True)
    )
    extended = problem._replace(
        rows=Rows(length, count, plan.offsets, skips=plan.skips),
        tokens=tokens._replace(q=q, k=k, v=v, g=g, beta=beta),
    )

    def scan_with_snapshots(boundaries: Array) -> tuple[Array, Ref]:
        """For a resumable order the scans write no final states."""
        states = Output((count, heads * io.order.strides[0]), jnp.float32)
        indices = SlotIndices(plan.numbers, None, boundaries, plan.numbers)
        own = Slots(indices, plan.numbers if slots.sources is None else slots.sources)
        buffers = StateBuffers(given.buffers.source, states)
        values, buffers = scan(extended, StateIO(io.order, buffers, own), Output.like(v))
        return values.reshape(length, -1), buffers.final

    (values, *_), reached = zip(*map(scan_with_snapshots, plan.boundaries), strict=True)
    out = Output((total, values.shape[1]), out.dtype)
    *_, out = launch(_delta_rule_pick_outputs, rows, slots, plan, values, out, programs=total)
    if io.buffers.final is not None:
        *_, io = launch(
            _delta_rule_save, rows, plan, by_head[1:], reached, io, programs=count * heads
        )
    return out, io.buffers


def _arrays(tokens: Tokens) -> list[Array]:
    return [tokens.q, tokens.k, tokens.v, tokens.g, tokens.beta]


def _delta_rule_plan_resumption(rows: Rows, io: StateIO, count: Index, out: _Plan) -> None:
    def visit(i: Array, passed: Array) -> Array:
        span = Span(i * _PLANNED, _PLANNED, count - i * _PLANNED)
        numbers = jnp.minimum(span.start + iota((_PLANNED,), 0), count - 1)
        slot, pending = io.slots.find(numbers), jnp.zeros(_PLANNED, jnp.int32)
        if io.buffers.source is not None:
            held = load(io.buffers.source, slot.source, io.order.strides[0] - 1, where=slot.reads)
            pending = jnp.clip(held.astype(jnp.int32), 0, PENDING - 1)
        tokens = [rows.length_of(numbers)]
        if io.slots.indices is not None and io.slots.has_snapshots:
            tokens.append(io.slots.indices.snapshot_at[numbers])
        for ref, x in zip(out.boundaries, tokens, strict=True):
            store(ref, span, value=jnp.where(pending + x < PENDING, -1, pending + x & -PENDING))
        is_taken = span.exists() if slot.is_usable is None else span.exists() & slot.is_usable
        lengths = jnp.where(is_taken, pending + tokens[0], 0)
        store(out.offsets, span._replace(start=span.start + 1), value=passed + jnp.cumsum(lengths))
        store(out.pending, span, value=pending)
        store(out.numbers, span, value=numbers)
        store(out.skips, span, value=jnp.full_like(numbers, -1))
        return passed + jnp.sum(lengths, dtype=jnp.int32)

    out.offsets[0] = jnp.int32(0)
    lax.fori_loop(0, ceil_div(count, _PLANNED), visit, jnp.int32(0))


def _own_token(rows: Rows, slots: Slots, plan: _Plan) -> tuple[Index, Index, Array, Array]:
    """This program's token, its extended place, whether it has one, and if not its output."""
    token = pl.program_id(0)
    row = div(token, rows.length)
    (first, last), sequence = rows.extent(row), rows.sequence_at(row, token)
    slot, is_real = slots.find(sequence.number), (first <= token) & (token < last)
    is_taken = is_real if slot.is_usable is None else is_real & slot.is_usable
    place = plan.offsets[sequence.number] + plan.pending[sequence.number] + token - sequence.start
    blank = rows.nan_if_refused(row, jnp.where(is_real, slot.output(jnp.float32(0)), 0.0))
    return token, pick(is_taken, place, 0), is_taken, blank


def _in_blocks(extent: int, visit: Callable[[Span], None]) -> None:
    size = min(pl.next_power_of_2(extent), _COPIED)
    pl.loop(0, ceil_div(extent, size))(lambda i: visit(block(i, size, extent)))


def _delta_rule_extend(
    rows: Rows, slots: Slots, plan: _Plan, new: list[Ref], out: list[Ref]
) -> None:
    token, place, is_taken, _ = _own_token(rows, slots, plan)

    def copy(source: Ref, target: Ref) -> None:
        _in_blocks(
            source.shape[1],
            lambda span: store(
                target, place, span, value=load(source, token, span), where=is_taken
            ),
        )

    for source, target in zip(new, out, strict=True):
        copy(source, target)


def _delta_rule_pick_outputs(rows: Rows, slots: Slots, plan: _Plan, values: Ref, out: Ref) -> None:
    token, place, is_taken, blank = _own_token(rows, slots, plan)

    def copy(span: Span) -> None:
        found = load_float(values, place, span, where=is_taken)
        store(out, token, span, value=jnp.where(is_taken, found, blank))

    _in_blocks(out.shape[1], copy)


def _pending_tiles(
    io: StateIO, arrays: list[Ref], head: Index, token: Index
) -> Iterator[tuple[Ref, Index, Span, Array, Array, Array]]:
    """For some tokens of k, v, g and beta: the array, its head and columns, and three tiles.

    Those are the tokens' numbers, their places in a state, and which of them exist.
    """
    first, heads = io.order.key_size * io.order.value_size, arrays[-1].shape[1]
    for ref in arrays:
        width = ref.shape[2]
        size = min(pl.next_power_of_2(width), _COLUMNS)
        for start in range(0, width, size):
            tokens, columns = token + iota((_TOKENS, size), 0), start + iota((_TOKENS, size), 1)
            places = head * io.order.strides[0] + first + tokens * width + columns
            own = div(head, heads // ref.shape[1])
            yield ref, own, block(start // size, size, width), tokens, places, columns < width
        first += PENDING * width


def _delta_rule_restore(io: StateIO, plan: _Plan, arrays: list[Ref]) -> None:
    """The first value head of a group writes its keys, and its queries, which are 0."""
    (queries, *kept), heads = arrays, arrays[-1].shape[1]
    head, number = program_index(heads)
    slot, pending = io.slots.find(number), plan.pending[number]

    @pl.loop(0, ceil_div(pending, _TOKENS))
    def _(i: Array) -> None:
        span = Span(plan.offsets[number] + i * _TOKENS, _TOKENS, pending - i * _TOKENS)
        for ref, own, columns, tokens, places, exists in _pending_tiles(
            io, kept, head, i * _TOKENS
        ):
            is_own = own * (heads // ref.shape[1]) == head
            is_held = exists & (tokens < pending) & is_own
            tile = load(io.buffers.source, slot.source, places, where=is_held)
            store(ref, span, own, columns, value=tile, where=is_own)
            if ref is kept[0]:
                store(queries, span, own, columns, value=jnp.zeros_like(tile), where=is_own)


def _delta_rule_save(
    rows: Rows, plan: _Plan, arrays: list[Ref], reached: tuple[Ref, ...], io: StateIO
) -> None:
    """A slot that a sequence stays in gets only the new tokens, until they fill a chunk."""
    head, number = program_index(arrays[-1].shape[1])
    slot, pending, length = io.slots.find(number), plan.pending[number], rows.length_of(number)
    (source, final), row = (io.buffers.source, io.buffers.final), rows.row_of(number)

    def write(after: Index, target: Index) -> None:
        boundary, left = pending + after & -PENDING, pending + after & PENDING - 1
        is_new, stays = boundary > 0, jnp.bool_(False)
        if slot.reads is not None:
            stays = slot.reads & (target == slot.source) & ~is_new

        def copy(span: Span) -> None:
            span = span._replace(start=head * io.order.strides[0] + span.start)
            is_final = len(reached) == 1 or after == length
            state = load(reached[0], number, span, where=is_new & is_final)
            for ref in reached[1:]:
                state += load(ref, number, span, where=is_new & (after != length))
            if source is not None:
                state += load(source, slot.source, span, where=all_of(~is_new, slot.reads))
            store(final, target, span, value=rows.nan_if_refused(row, state))

        pl.when(~stays)(lambda: _in_blocks(io.order.key_size * io.order.value_size, copy))

        @pl.loop(
            pick(stays, div(pending, _TOKENS), 0), ceil_div(pick(stays, left, PENDING), _TOKENS)
        )
        def _(i: Array) -> None:
            first = i * _TOKENS
            start = pick(first < left, plan.offsets[number] + boundary + first, 0)
            for ref, own, columns, tokens, places, exists in _pending_tiles(
                io, arrays, head, first
            ):
                tile = load_float(ref, Span(start, _TOKENS, left - first), own, columns)
                is_due = exists & (~stays | ((pending <= tokens) & (tokens < left)))
                store(final, target, places, value=rows.nan_if_refused(row, tile), where=is_due)

        sync_threads()
        count = rows.nan_if_refused(row, left.astype(jnp.float32))
        store(final, target, (head + 1) * io.order.strides[0] - 1, value=count)
        sync_threads()  # The next slot may be the one that this has read.

    io.slots.for_each_write(slot, length, write)
