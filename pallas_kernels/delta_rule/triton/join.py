"""Chains the summaries of `common/cuts.py` into the states at the cuts: `Sᵀ ← S₀ᵀ + Sᵀ Mᵀ`.

A program takes a block of one head's columns through a row. Mᵀ goes straight into the product, in a
loop with no branch, so that Triton fetches it ahead. S₀ᵀ is loaded a step early by hand.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import tf32
from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import (
    Product,
    Span,
    ceil_div,
    div,
    iota,
    load,
    plain_dot,
    program_index,
    store,
)
from pallas_kernels.delta_rule.common.cuts import Cuts, Starts, Summaries
from pallas_kernels.delta_rule.common.edges import Edges, StateTile
from pallas_kernels.delta_rule.common.settings import Settings
from pallas_kernels.runtime.launch import Index, InPlace, Output, Ref, launch
from pallas_kernels.runtime.residuals import residual

_WIDTH, _WARPS = 16, 8
_SEARCHED = 128  # Parts whose reach is read at a time.


def join(
    settings: Settings, rows: Rows, cuts: Cuts, reach: Array, summaries: Summaries, edges: Edges
) -> Starts:
    settings = replace(settings, width=min(settings.width, _WIDTH))
    blocks = settings.value_blocks * settings.value_heads
    *_, (states, _, _) = launch(
        _delta_rule_join,
        *(settings, cuts, reach, summaries._replace(states=InPlace(summaries.states))),
        programs=blocks * cuts.total // cuts.in_row,
        warps=_WARPS,
        stages=settings.gradient_stages,
    )
    if has_firsts := edges.stored.in_place:
        *_, states = launch(
            _copy_first_states,
            *(settings, rows, cuts, edges.for_reading(), InPlace(states)),
            programs=blocks * cuts.total,
        )
    elif not cuts.reverse:
        states = residual("starts", states)
    return Starts(cuts, states, has_firsts)


def compose(
    settings: Settings, cuts: Cuts, reach: Array, summaries: Summaries
) -> tuple[Array, Array]:
    """S₀ `[rows, Hv, K, V]` and M `[rows, Hv, K, K]` at each row's edge, from its parts."""
    settings = replace(settings, width=min(settings.width, _WIDTH))
    shape = cuts.total, settings.value_heads, settings.key_size
    return launch(
        _delta_rule_compose,
        *(settings, cuts, reach, summaries),
        *(Output((*shape, x), jnp.float32) for x in (settings.value_size, settings.key_size)),
        programs=settings.summary_blocks * settings.value_heads * cuts.total,
        warps=_WARPS,
        stages=settings.gradient_stages,
    )[-2:]


def for_joining(settings: Settings, transition: Array) -> Array:
    """Mᵀ as it is stored. 16-bit inputs take TF32, since bfloat16 would round a state at each cut.

    A NaN that this loses is in S₀ too.
    """
    return tf32.quick_operand(transition) if settings.product is Product.BF16 else transition


def _delta_rule_join(settings: Settings, cuts: Cuts, reach_ref: Ref, summaries: Summaries) -> None:
    block, head, row = program_index(settings.value_blocks, settings.value_heads)
    columns, keys = settings.values(block), settings.keys
    parts = cuts.parts if cuts.has_parts else 1
    first, stop = (x * cuts.in_row * parts for x in (row, row + 1))

    def locate(part: Array) -> tuple[Array, Array, Array]:
        """The part's cut, whether it lies next to that, and whether it links to the one before."""
        cut = div(part, parts)
        distance = (cut + 1) * parts - 1 - part
        return cut, distance == 0, cuts.links(reach_ref[cut, head], distance)

    def search(i: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        numbers = jnp.minimum(first + i * _SEARCHED + iota((_SEARCHED,), 0), stop - 1)
        links = locate(numbers)[2]
        return (
            jnp.minimum(bounds[0], jnp.min(jnp.where(links, numbers - 1, stop))),
            jnp.maximum(bounds[1], jnp.max(jnp.where(links, numbers + 1, first))),
        )

    def fetch(part: Array) -> tuple[Array, Array]:
        """S₀ᵀ, and whether the part links. If it does not, its Mᵀ was never written."""
        cut, is_at_cut, links = locate(part)
        return _own_state(summaries, cut, part, is_at_cut, head, columns, keys), links

    def link(part: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        (state, own, links), following = carry, fetch(jnp.minimum(part + 1, stop - 1))
        carried = _carry(settings, state, load(summaries.transitions, part, head, keys, keys))
        state, (cut, is_at_cut, _) = jnp.where(links, own + carried, own), locate(part)
        store(summaries.states, cut, head, columns, keys, value=state, where=is_at_cut & links)
        return state, *following

    blocks = ceil_div(stop - first, _SEARCHED)
    begin, end = lax.fori_loop(0, blocks, search, (jnp.int32(stop), jnp.int32(first)))

    @pl.when(begin < end)
    def _() -> None:
        lax.fori_loop(begin + 1, end, link, (fetch(begin)[0], *fetch(begin + 1)))


def _delta_rule_compose(
    settings: Settings, cuts: Cuts, reach_ref: Ref, summaries: Summaries, *out: Ref
) -> None:
    block, head, row = program_index(settings.summary_blocks, settings.value_heads)
    (values, m_columns), keys = settings.summary_columns(block), settings.keys
    count, stop = ceil_div(reach_ref[row, head], cuts.part), (row + 1) * cuts.parts

    def link(part: Array, state: Array) -> Array:
        own = _own_state(summaries, row, part, part == stop - 1, head, values, keys)
        return own + _carry(settings, state, load(summaries.transitions, part, head, keys, keys))

    state = lax.fori_loop(stop - count, stop, link, identity_block(m_columns, keys)).T
    lax.cond(
        block < settings.value_blocks,
        lambda: store(out[0], row, head, keys, values, value=state),
        lambda: store(out[1], row, head, keys, m_columns, value=state),
    )


def identity_block(columns: Span, keys: Span) -> Array:
    """Columns of the identity, transposed. Those before the first are 0."""
    shape = columns.size, keys.size
    return (columns.start + iota(shape, 0) == iota(shape, 1)).astype(jnp.float32)


def _own_state(
    summaries: Summaries, cut: Index, part: Index, is_at_cut: Array, *place: Any
) -> Array:
    own = load(summaries.states, cut, *place, where=is_at_cut)
    if summaries.others is not None:
        own += load(summaries.others, part, *place, where=~is_at_cut)
    return own


def _carry(settings: Settings, state: Array, transition: Array) -> Array:
    if settings.product is Product.BF16:
        return plain_dot(tf32.operand(state), transition)
    return settings.product(state, transition)


def _copy_first_states(settings: Settings, rows: Rows, cuts: Cuts, edges: Edges, out: Ref) -> None:
    """A later piece could overwrite a sequence's slot before its first piece has read it."""
    block, head, index = program_index(settings.value_blocks, settings.value_heads)
    columns, keys = settings.values(block), settings.keys

    def copy(sequence: Sequence, cut: Index) -> None:
        _, is_first = cuts.before(sequence, cut)
        tile = StateTile(edges.order, head, keys, columns, transposed=True)
        state = edges.first(tile, sequence.number, where=is_first)
        store(out, cuts.total + index, head, columns, keys, value=state, where=is_first)

    cuts.visit(rows, index, copy)
