"""The delta rule one token at a time, for decoding.

    S ← exp(g) ∘ S      e = β (v − Sᵀk)      o = scale · (Sᵀq + (q·k) e)      S ← S + k ⊗ e

Reading and writing the state is most of the cost. A program keeps a block of its columns in
registers for all of a sequence's tokens. Both sums over K come from the old state, so neither waits
for the other. Where `drafts.py` serves, it takes several tokens at a time instead.
"""

import operator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.slots import Slot, Slots
from pallas_kernels.common.state_buffers import StateBuffers
from pallas_kernels.common.tiles import (
    Span,
    all_of,
    block,
    ceil_div,
    div,
    load_float,
    pick,
    program_index,
    store,
)
from pallas_kernels.delta_rule.common.arguments import Arguments, Options, Tokens
from pallas_kernels.delta_rule.common.numerics import NORM_EPSILON
from pallas_kernels.delta_rule.common.states import StateIO, StateOrder, StateTile
from pallas_kernels.delta_rule.recurrent.draft_loop import DraftLoop
from pallas_kernels.delta_rule.recurrent.drafts import DRAFT_WIDTH, WARPS, DraftTile, serves
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

KeyBlocks = list[Array]
"""A vector of keys, or a block of the state, in blocks along K."""

_BLANKED = 16  # Tokens of padding that are written at a time.


@dataclass(frozen=True)
class _Settings:
    options: Options  # Only those that change the code, so that other calls share it.
    height: int  # Keys in a block.
    width: int
    is_one_token: bool  # Compiled in, since a loop would add a fifth to the smallest step.
    has_drafts: bool


def forward(call: Arguments, options: Options) -> tuple[Array, Array | None]:
    rows, buffers = call.rows(), call.buffers(options).recycled(any(options.spare))
    state_io = StateIO(call.order(options), buffers, Slots.of(rows, call.indices, call.state))
    out, buffers = recur(rows, call.tokens.flat(), options, state_io)
    return out.reshape(call.tokens.v.shape), buffers.result(call.final(options))


def recur(
    rows: Rows, tokens: Tokens, options: Options, state_io: StateIO
) -> tuple[Array, StateBuffers]:
    """Runs flat tokens. With `rows.skips`, it takes only the sequences that the scans skip."""
    count, heads, value_size = tokens.v.shape
    states = count // rows.length * rows.count * heads
    height, width = _tile(state_io.order, is_busy=states >= 4 * options.card.multiprocessors)
    if has_drafts := rows.length > 1 and serves(tokens):
        width = DRAFT_WIDTH
    arithmetic = Options(options.scale, options.normalize, lower_bound=options.lower_bound)
    settings = _Settings(arithmetic, height, width, rows.length == 1, has_drafts)
    out, programs = Output.like(tokens.v), ceil_div(value_size, width) * states
    *_, state_io, y = launch(
        _delta_rule_recurrent, settings, rows, tokens, state_io, out, programs=programs, warps=WARPS
    )
    return y, state_io.buffers


def _tile(order: StateOrder, *, is_busy: bool) -> tuple[int, int]:
    """The keys in a block, and a program's columns.

    Triton loads a vector that is shorter than a program straight into the threads that use it. A
    longer one passes through shared memory, and the loads after it wait. With the values first, a
    block's row is one cache line, so that a sum over K crosses only eight threads.
    """
    height = 32 if order.values_first else 64
    # Wider blocks stream better, once there are programs enough to fill the card.
    width = 64 if is_busy and order.key_size <= 128 else 32
    sizes = (pl.next_power_of_2(x) for x in (order.key_size, order.value_size))
    height, width = map(min, sizes, (height, width))
    return height, width


class DecodeToken(NamedTuple):
    """One token of one head, in float32."""

    q: KeyBlocks
    k: KeyBlocks
    v: Array
    g: KeyBlocks  # Or the same number for each block.
    beta: Array

    def step(self, state: KeyBlocks, *, scale: float, normalize: bool) -> tuple[KeyBlocks, Array]:
        """The next state, and the output."""
        q, k, v, g, beta = self
        q_scale, k_scale = (
            lax.rsqrt(_dot(x, x) + NORM_EPSILON) if normalize else 1.0 for x in (q, k)
        )
        state = [
            rows * (jnp.exp(x)[:, None] if x.ndim else jnp.exp(x))
            for rows, x in zip(state, g, strict=True)
        ]
        # With β used before the sum, the compiler does not put off its load until after it.
        error = k_scale * (beta * v - k_scale * _dot([beta * x[:, None] for x in k], state))
        out = _dot([x[:, None] for x in q], state) + _dot(q, k) * error
        state = [rows + x[:, None] * error[None, :] for rows, x in zip(state, k, strict=True)]
        return state, out * (scale * q_scale)


def _dot(a: KeyBlocks, b: KeyBlocks) -> Array:
    return jnp.sum(reduce(operator.add, map(operator.mul, a, b)), axis=0)


def _delta_rule_recurrent(
    settings: _Settings, rows: Rows, tokens: Tokens, state_io: StateIO, out_ref: Ref
) -> None:
    rows = rows._replace(length=1) if settings.is_one_token else rows
    rows = rows._replace(count=1) if rows.offsets is None else rows
    (_, key_heads, key_size), (_, heads, value_size) = tokens.k.shape, tokens.v.shape
    value_block, head, number, row = program_index(
        ceil_div(value_size, settings.width), heads, rows.count
    )
    key_head, options = div(head, heads // key_heads), settings.options
    order, buffers, slots = state_io.order, state_io.buffers, state_io.slots
    keys = [block(i, settings.height, key_size) for i in range(ceil_div(key_size, settings.height))]
    columns = block(value_block, settings.width, value_size)
    tiles: list[Any] = [StateTile(order, head, span, columns) for span in keys]
    if settings.has_drafts:
        tiles = [DraftTile(order, head, columns.start)]

    def save(state: list[Any], index: Index, where: Array | None) -> None:
        for tile, values in zip(tiles, state, strict=True):
            tile.write(buffers.final, index, values, where)

    def read_gates(at: Index) -> KeyBlocks:
        if tokens.gates.has_channels:
            return [tokens.gates.read(options.lower_bound, at, head, x).value for x in keys]
        return [tokens.gates.read(options.lower_bound, at, head).value] * len(keys)

    def step(sequence: Sequence, slot: Slot, at: Index, state: KeyBlocks) -> KeyBlocks:
        q, k = ([load_float(x, at, key_head, span) for span in keys] for x in (tokens.q, tokens.k))
        v, beta = load_float(tokens.v, at, head, columns), load_float(tokens.beta, at, head)
        token = DecodeToken(q, k, v, read_gates(at), beta)
        state, out = token.step(state, scale=options.scale, normalize=options.normalize)
        store(out_ref, at, head, columns, value=slot.output(out))
        if slots.is_by_token:
            save(state, *slots.target(slot, at - sequence.start))
        return state

    def run(sequence: Sequence) -> None:
        if settings.has_drafts:
            drafts = DraftLoop(tokens, state_io, out_ref, tiles[0], sequence, options)
            first = drafts.load(sequence.start)
        slot = slots.find(sequence.number)
        index, writes = (None, None) if slots.is_by_token else slots.target(slot)
        is_needed = None
        if slots.indices is not None and rows.offsets is not None:
            is_needed = sequence.start < sequence.end
            if not slots.is_by_token:  # An empty sequence may copy its state to another slot.
                is_needed |= (index != slot.source) | jnp.logical_not(slot.reads)  # type: ignore[arg-type]
        state = [x.read(buffers.source, slot.source, all_of(slot.reads, is_needed)) for x in tiles]
        slot = slots.unless_shared(slot)
        if settings.is_one_token and rows.offsets is None:
            state = step(sequence, slot, sequence.start, state)
        else:
            end = sequence.end
            if slot.is_usable is not None:
                end = pick(slot.is_usable, end, sequence.start)
                blank(slot, end, sequence.end)
            if settings.has_drafts:
                state = [drafts.run(first, slot, end - sequence.start, *state)]
            else:
                state = lax.fori_loop(sequence.start, end, partial(step, sequence, slot), state)
        if buffers.final is not None and not slots.is_by_token:
            if slots.indices is None:
                state = jax.tree.map(partial(rows.nan_if_refused, row), state)
            save(state, index, all_of(writes, slot.is_usable, is_needed))

    def blank(slot: Slot, start: Index, end: Index) -> None:
        @pl.loop(0, ceil_div(end - start, _BLANKED))
        def _(i: Array) -> None:
            span = Span(start + i * _BLANKED, _BLANKED, end - start - i * _BLANKED)
            store(out_ref, span, head, columns, value=slot.output(zeros))

    def clear(span: Span) -> None:
        store(out_ref, span, head, columns, value=rows.nan_if_refused(row, zeros))

    zeros, sequence = jnp.zeros((_BLANKED, columns.size), jnp.float32), rows.sequence(row, number)
    if rows.skips is None:
        run(sequence)
        rows.for_each_padding(row, number, ceil_div(rows.length, rows.count), _BLANKED, clear)
    else:
        pl.when(~rows.takes(sequence))(lambda: run(sequence))
