"""The running sum of the sequences' lengths.

Lengths are data that nobody may have checked. A negative one counts as 0 and the sum stops at the
number of rows, so the offsets never decrease and never leave the array.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.launch import Index, Output, Ref, launch
from pallas_kernels.sequences import Rows
from pallas_kernels.tiles import Span, ceil_div, load, program_index, store

_BLOCK = 1024


def find_sequences(lengths: Array, rows: int) -> Rows:
    """The launch argument for sequences of `[B, N]` lengths, on B runs of `rows` rows."""
    batch, count = lengths.shape
    blocks, lengths, totals = ceil_div(count, _BLOCK), lengths.reshape(-1), None
    programs = batch * blocks
    if blocks > 1:
        totals = Output((programs,), jnp.int32)
        *_, totals = launch(_add_lengths, rows, count, lengths, totals, programs=programs)
    offsets = Output((batch * (count + 1),), jnp.int32)
    *_, offsets = launch(_find_offsets, rows, count, lengths, totals, offsets, programs=programs)
    return Rows(rows, count, offsets)


def _add_lengths(rows: Index, count: Index, lengths_ref: Ref, totals_ref: Ref) -> None:
    _, _, own = _own_block(count)
    store(totals_ref, pl.program_id(0), value=_capped(jnp.sum, load(lengths_ref, own), rows))


def _find_offsets(
    rows: Index, count: Index, lengths_ref: Ref, totals_ref: Ref | None, offsets_ref: Ref
) -> None:
    block, element, own = _own_block(count)
    first = pl.program_id(0) - block

    def add_totals(i: Array, before: Array) -> Array:
        earlier = Span(first + i * _BLOCK, _BLOCK, block - i * _BLOCK)
        return before + _capped(jnp.sum, load(totals_ref, earlier), rows - before)

    before = jnp.int32(0)
    if totals_ref is not None:
        before = lax.fori_loop(0, ceil_div(block, _BLOCK), add_totals, before)
    ends = before + _capped(jnp.cumsum, load(lengths_ref, own), rows - before)
    store(offsets_ref, own._replace(start=own.start + element + 1), value=ends)
    pl.when(block == 0)(lambda: store(offsets_ref, own.start + element, value=before))


def _own_block(count: Index) -> tuple[Index, Index, Span]:
    block, element = program_index(ceil_div(count, _BLOCK))
    return block, element, Span(element * count + block * _BLOCK, _BLOCK, count - block * _BLOCK)


def _capped(add: Callable[[Array], Array], lengths: Array, most: Index) -> Array:
    """`min(add(lengths), most)`, summed in 16-bit halves so that it cannot overflow."""
    lengths = jnp.maximum(lengths, 0)
    low = add(lengths & 0xFFFF)
    high = add(lengths >> 16) + (low >> 16)
    total = (jnp.minimum(high, 0x7FFF) << 16) | (low & 0xFFFF)
    return jnp.minimum(lax.select(high > 0x7FFF, jnp.full_like(total, 2**31 - 1), total), most)
