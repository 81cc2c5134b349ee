"""Chains the summaries of `splits.py` into the states at the split points: `Sᵀ ← S₀ᵀ + Sᵀ Mᵀ`.

A program takes a block of one head's columns through a row. Mᵀ goes straight into the matmul, in a
loop with no branch, so that Triton fetches it ahead. S₀ᵀ is loaded a step early by hand.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import tf32
from pallas_kernels.common.matmul import Matmul, plain_dot
from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, ceil_div, div, iota, load, program_index, store
from pallas_kernels.delta_rule.common.states import StateIO, StateTile
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.delta_rule.scan.splits import SplitPoints, Starts, Summaries
from pallas_kernels.runtime.launch import Index, InPlace, Output, Ref, launch
from pallas_kernels.runtime.residuals import residual

_WIDTH = 16
_SEARCHED = 128  # Subsplits whose lookback is read at a time.


def join(settings: Settings, rows: Rows, summaries: Summaries, state_io: StateIO) -> Starts:
    settings, points = replace(settings, width=min(settings.width, _WIDTH)), summaries.points
    blocks, stages = settings.value_blocks * settings.value_heads, settings.gradient_stages
    out = summaries._replace(states=InPlace(summaries.states))
    programs = blocks * points.total // points.in_row
    _, out = launch(_delta_rule_join, settings, out, programs=programs, warps=8, stages=stages)
    states = out.states
    if has_firsts := state_io.buffers.in_place:
        given, programs = state_io.for_reading(), blocks * points.total
        *_, states = launch(
            _copy_first_states, settings, rows, points, given, InPlace(states), programs=programs
        )
    elif not points.reverse:
        states = residual("starts", states)
    return Starts(points, states, has_firsts)


def compose(settings: Settings, summaries: Summaries) -> list[Array]:
    """S₀ `[rows, Hv, K, V]` and M `[rows, Hv, K, K]` at each shard's end, from its subsplits."""
    settings, count = replace(settings, width=min(settings.width, _WIDTH)), summaries.points.total
    shape, stages = (count, settings.value_heads, settings.key_size), settings.gradient_stages
    out = [Output((*shape, x), jnp.float32) for x in (settings.value_size, settings.key_size)]
    programs = settings.summary_blocks * settings.value_heads * count
    return launch(
        _delta_rule_compose, settings, summaries, out, programs=programs, warps=8, stages=stages
    )[-1]


def for_joining(settings: Settings, points: SplitPoints, transition: Array) -> Array:
    """Mᵀ as it is stored. 16-bit inputs take TF32: bfloat16 would round the state at each link.

    A NaN that this loses is in S₀ too. A tree's join takes all of float32.
    """
    is_rounded = settings.matmul is Matmul.BF16 and points.needs is None
    return tf32.quick_operand(transition) if is_rounded else transition


def _delta_rule_join(settings: Settings, summaries: Summaries) -> None:
    block, head, row = program_index(settings.value_blocks, settings.value_heads)
    points, columns, keys = summaries.points, settings.values(block), settings.keys
    subsplits = points.subsplits if points.has_subsplits else 1
    first, stop = (x * points.in_row * subsplits for x in (row, row + 1))

    def locate(subsplit: Array) -> tuple[Array, Array, Array]:
        """Its split point, whether it is the last before that, and whether it links back."""
        point = div(subsplit, subsplits)
        distance = (point + 1) * subsplits - 1 - subsplit
        return point, distance == 0, points.links(summaries.lookback[point, head], distance)

    def search(i: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        numbers = jnp.minimum(first + i * _SEARCHED + iota((_SEARCHED,), 0), stop - 1)
        links = locate(numbers)[2]
        return (
            jnp.minimum(bounds[0], jnp.min(jnp.where(links, numbers - 1, stop))),
            jnp.maximum(bounds[1], jnp.max(jnp.where(links, numbers + 1, first))),
        )

    def fetch(subsplit: Array) -> tuple[Array, Array]:
        """S₀ᵀ, and whether the subsplit links. If it does not, its Mᵀ was never written."""
        point, is_last, links = locate(subsplit)
        return _own_state(summaries, point, subsplit, is_last, head, columns, keys), links

    def link(subsplit: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        (state, own, links), following = carry, fetch(jnp.minimum(subsplit + 1, stop - 1))
        carried = _carry(settings, state, load(summaries.transitions, subsplit, head, keys, keys))
        state, (point, is_last, _) = jnp.where(links, own + carried, own), locate(subsplit)
        store(summaries.states, point, head, columns, keys, value=state, where=is_last & links)
        return state, *following

    blocks = ceil_div(stop - first, _SEARCHED)
    begin, end = lax.fori_loop(0, blocks, search, (jnp.int32(stop), jnp.int32(first)))

    @pl.when(begin < end)
    def _() -> None:
        lax.fori_loop(begin + 1, end, link, (fetch(begin)[0], *fetch(begin + 1)))


def _delta_rule_compose(settings: Settings, summaries: Summaries, out: list[Ref]) -> None:
    block, head, row = program_index(settings.summary_blocks, settings.value_heads)
    (values, m_columns), keys = settings.summary_columns(block), settings.keys
    (state_ref, transition_ref), points = out, summaries.points
    count, stop = (
        ceil_div(summaries.lookback[row, head], points.subsplit_size),
        (row + 1) * points.subsplits,
    )

    def link(subsplit: Array, state: Array) -> Array:
        own = _own_state(summaries, row, subsplit, subsplit == stop - 1, head, values, keys)
        return own + _carry(
            settings, state, load(summaries.transitions, subsplit, head, keys, keys)
        )

    state = lax.fori_loop(stop - count, stop, link, identity_block(m_columns, keys)).T
    lax.cond(
        block < settings.value_blocks,
        lambda: store(state_ref, row, head, keys, values, value=state),
        lambda: store(transition_ref, row, head, keys, m_columns, value=state),
    )


def identity_block(columns: Span, keys: Span) -> Array:
    """Columns of the identity, transposed. Those before the first are 0."""
    shape = columns.size, keys.size
    return (columns.start + iota(shape, 0) == iota(shape, 1)).astype(jnp.float32)


def _own_state(
    summaries: Summaries, point: Index, subsplit: Index, is_last: Array, *place: Span | Index
) -> Array:
    own = load(summaries.states, point, *place, where=is_last)
    if summaries.others is not None:
        own += load(summaries.others, subsplit, *place, where=~is_last)
    return own


def _carry(settings: Settings, state: Array, transition: Array) -> Array:
    if settings.matmul is Matmul.BF16:
        return plain_dot(tf32.operand(state), transition)
    return settings.matmul(state, transition)


def _copy_first_states(
    settings: Settings, rows: Rows, points: SplitPoints, state_io: StateIO, out: Ref
) -> None:
    """A later split could overwrite a sequence's slot before its first split has read it."""
    block, head, index = program_index(settings.value_blocks, settings.value_heads)
    columns, keys = settings.values(block), settings.keys

    def copy(sequence: Sequence, point: Index) -> None:
        _, is_first = points.before(sequence, point)
        tile = StateTile(state_io.order, head, keys, columns, transposed=True)
        state = state_io.first(tile, sequence.number, where=is_first)
        store(out, points.total + index, head, columns, keys, value=state, where=is_first)

    points.visit(rows, index, copy)
