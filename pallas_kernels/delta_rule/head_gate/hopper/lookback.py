"""Small Triton kernels that find each split point's lookback, where its summary has to start.

The first sums each chunk's gates, for all heads at once, since one head's gates lie a cache line
apart. The second counts the chunks that it takes to forget. Keys that are not normalised can grow
the state faster than it decays, so a third then checks those chunks' keys.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import (
    Span,
    block,
    ceil_div,
    iota,
    load,
    load_float,
    program_index,
    store,
)
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.numerics import MIN_LOG_DECAY
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.delta_rule.scan.splits import SplitPoints
from pallas_kernels.runtime.launch import Index, InPlace, Output, Ref, launch

_HEADS = 32  # Heads whose gates a program sums.
_SEARCHED = 256  # Chunks whose sums are read at a time.
_NEGLIGIBLE = -16.0  # The log of a share of the state that 16-bit matmuls would not notice.
_KEYS = 64  # Keys that a program checks at a time, twice for a whole split.
_MOST_CHECKERS = 8192  # Of all split points, since most of a tree's may be idle.
_MARGIN = 1.0  # Forgetting beyond what is needed, to allow for a few long keys.


class _Keys(NamedTuple):
    checkers: Index  # Programs for each split point and head.
    k: Ref
    beta: Ref


def find_lookback(settings: Settings, rows: Rows, points: SplitPoints, tokens: Tokens) -> Array:
    """`[points, Hv]`, with 0 where a partition has no split point."""
    heads, chunks = settings.value_heads, points.total * ceil_div(points.split_size, settings.chunk)
    out, programs = Output((chunks, heads), jnp.float32), chunks * ceil_div(heads, _HEADS)
    *_, sums = launch(_delta_rule_decays, settings, rows, points, tokens.g, out, programs=programs)
    out, programs = Output((points.total, heads), jnp.int32), points.total * heads
    *_, lookback = launch(
        _delta_rule_lookback, settings, rows, points, sums, out, programs=programs, warps=8
    )
    if not settings.normalize:
        checkers = min(ceil_div(points.split_size, 2 * _KEYS), max(_MOST_CHECKERS // programs, 1))
        keys, programs = _Keys(checkers, tokens.k, tokens.beta), programs * checkers
        *_, lookback = launch(
            _delta_rule_growth, settings, rows, points, keys, InPlace(lookback), programs=programs
        )
    return lookback


def _next_to(points: SplitPoints, point: Index, length: Index, done: Index, size: int) -> Span:
    """Of the `length` tokens before a split point, up to `size` after the `done` nearest ones."""
    count = jnp.minimum(length - done, size)
    return Span(point + done if points.reverse else point - done - count, size, count)


def _delta_rule_decays(
    settings: Settings, rows: Rows, points: SplitPoints, g_ref: Ref, out: Ref
) -> None:
    size, chunks = settings.chunk, ceil_div(points.split_size, settings.chunk)
    distance, index, number = program_index(chunks, points.total)
    heads = block(number, _HEADS, settings.value_heads)

    def add_up(sequence: Sequence, point: Index) -> None:
        length, _ = points.before(sequence, point)
        g = load_float(g_ref, _next_to(points, point, length, distance * size, size), heads)
        total = jnp.sum(jnp.where(g < MIN_LOG_DECAY, MIN_LOG_DECAY, g), axis=0)
        store(out, index * chunks + distance, heads, value=total)

    points.visit(rows, index, add_up)


def _delta_rule_lookback(
    settings: Settings, rows: Rows, points: SplitPoints, sums: Ref, out: Ref
) -> None:
    (head, index), size = program_index(settings.value_heads), settings.chunk
    chunks = ceil_div(points.split_size, size)

    def search(sequence: Sequence, point: Index) -> Index:
        def read_on(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            done, (decayed, lookback) = i * _SEARCHED, carry
            by_chunk = load(sums, Span(index * chunks + done, _SEARCHED, chunks - done), head)
            forgets = decayed + jnp.cumsum(by_chunk) <= _NEGLIGIBLE - _MARGIN
            state_ios = (done + iota((_SEARCHED,), 0) + 1) * size
            lookback = jnp.minimum(jnp.min(jnp.where(forgets, state_ios, lookback)), lookback)
            return decayed + jnp.sum(by_chunk), lookback

        start = jnp.float32(0), points.full_lookback(sequence, point)
        return lax.fori_loop(0, ceil_div(chunks, _SEARCHED), read_on, start)[1]

    out[index, head] = points.visit(rows, index, search, otherwise=jnp.int32(0))


def _delta_rule_growth(
    settings: Settings, rows: Rows, points: SplitPoints, keys: _Keys, lookback_ref: Ref
) -> None:
    """A token stretches the state by at most |1 − β‖k‖²|.

    A program whose keys use up its share of the margin sets the full lookback. Others that see
    this early have nothing left to do, so the result does not depend on their order.
    """
    head, index, checker = program_index(settings.value_heads, points.total)
    lookback, checkers = lookback_ref[index, head], keys.checkers

    def check(sequence: Sequence, point: Index) -> None:
        def add(i: Array, total: Array) -> Array:
            span = _next_to(points, point, lookback, (i * checkers + checker) * _KEYS, _KEYS)
            k = load_float(keys.k, span, settings.key_head(head), settings.keys)
            factor = jnp.abs(1 - load_float(keys.beta, span, head) * jnp.sum(k * k, axis=1))
            return total + jnp.log(jnp.maximum(factor, 1.0))

        full = points.full_lookback(sequence, point)

        @pl.when(lookback < full)
        def _() -> None:
            reads = ceil_div(lookback - checker * _KEYS, checkers * _KEYS)
            growth = jnp.sum(lax.fori_loop(0, reads, add, jnp.zeros(_KEYS)))
            sharing = jnp.minimum(ceil_div(lookback, _KEYS), checkers)
            store(lookback_ref, index, head, value=full, where=growth * sharing > _MARGIN)

    pl.when((checker * _KEYS < lookback) & (lookback <= points.split_size))(
        lambda: points.visit(rows, index, check)
    )
