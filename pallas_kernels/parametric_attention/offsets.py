"""The running sum of the sequences' lengths.

Lengths are data that the host may not have seen. If one is negative, or their sum passes the number
of rows, all offsets are −1, which marks them as refused (see `sequences.py`).
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.tiles import Span, ceil_div, iota, load, pick, program_index, store
from pallas_kernels.runtime.launch import Index, Output, Ref, launch
from pallas_kernels.runtime.residuals import residual

_BLOCK = 1024
_TOO_MANY = 2**31 - 1


def find_sequences(lengths: Array, rows: int) -> Rows:
    """The launch argument for sequences of `[B, N]` lengths, on B runs of `rows` rows."""
    batch, count = lengths.shape
    blocks, lengths, totals = ceil_div(count, _BLOCK), lengths.reshape(-1), None
    programs = batch * blocks
    if blocks > 1:
        totals = Output((programs,), jnp.int32)
        *_, totals = launch(_add_lengths, count, lengths, totals, programs=programs)
    offsets = Output((batch * (count + 1),), jnp.int32)
    *_, offsets = launch(_find_offsets, rows, count, lengths, totals, offsets, programs=programs)
    return Rows(rows, count, residual("offsets", offsets))


def _add_lengths(count: Index, lengths_ref: Ref, totals_ref: Ref) -> None:
    _, _, own = _own_block(count)
    store(totals_ref, pl.program_id(0), value=_saturated_sum(load(lengths_ref, own)))


def _find_offsets(
    rows: Index, count: Index, lengths_ref: Ref, totals_ref: Ref | None, offsets_ref: Ref
) -> None:
    block, element, own = _own_block(count)
    first, blocks = pl.program_id(0) - block, ceil_div(count, _BLOCK)
    lengths = load(lengths_ref, own)

    def add_totals(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        totals = load(totals_ref, Span(first + i * _BLOCK, _BLOCK, blocks - i * _BLOCK))
        earlier = jnp.where(i * _BLOCK + iota((_BLOCK,), 0) < block, totals, 0)
        total = sums[1] + jnp.minimum(_saturated_sum(totals), _TOO_MANY - sums[1])
        return sums[0] + jnp.sum(earlier), total

    if totals_ref is None:
        before, total = jnp.int32(0), _saturated_sum(lengths)
    else:
        zero = jnp.int32(0)
        before, total = lax.fori_loop(0, ceil_div(blocks, _BLOCK), add_totals, (zero, zero))
    is_refused = total > rows
    ends = jnp.where(is_refused, -1, before + jnp.cumsum(lengths))
    store(offsets_ref, own._replace(start=own.start + element + 1), value=ends)
    start = pick(is_refused, -1, 0)
    pl.when(block == 0)(lambda: store(offsets_ref, own.start + element, value=start))


def _own_block(count: Index) -> tuple[Index, Index, Span]:
    block, element = program_index(ceil_div(count, _BLOCK))
    return block, element, Span(element * count + block * _BLOCK, _BLOCK, count - block * _BLOCK)


def _saturated_sum(lengths: Array) -> Array:
    """The sum, or `_TOO_MANY` if it overflows or a length is negative. It adds 16-bit halves."""
    lengths = jnp.where(lengths < 0, _TOO_MANY, lengths)
    low = jnp.sum(lengths & 0xFFFF)
    high = jnp.sum(lengths >> 16) + (low >> 16)
    return pick(high > 0x7FFF, _TOO_MANY, (high << 16) | (low & 0xFFFF))
