"""Small Triton kernels that find each cut's reach, where its summary has to start.

The first sums the gates of each chunk before a cut, for all heads at once, since one head's gates
lie a cache line apart. The second counts the chunks that it takes to forget. Keys that are not
normalised can grow the state faster than it decays, so a third then checks those chunks' keys.
"""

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
from pallas_kernels.delta_rule.common.cuts import Cuts
from pallas_kernels.delta_rule.common.settings import FORGOTTEN, Settings
from pallas_kernels.delta_rule.hopper.pipeline import RuleInputs
from pallas_kernels.runtime.launch import Index, InPlace, Output, Ref, launch

_HEADS = 32  # Whose gates a program sums.
_SEARCHED = 256  # Chunks whose sums are read at a time.
_NEGLIGIBLE = -16.0  # The log of a share of the state that 16-bit products would not notice.
_KEYS = 64  # That a program checks at a time. It has two such turns for a whole piece.
_MARGIN = 1.0  # Forgetting beyond what is needed, to allow for a few long keys.


def find_reach(settings: Settings, rows: Rows, cuts: Cuts, inputs: RuleInputs) -> Array:
    """`[cuts, Hv]`, with 0 where a stretch has no cut."""
    heads, chunks = settings.value_heads, cuts.total * ceil_div(cuts.piece, settings.chunk)
    *_, sums = launch(
        _delta_rule_decays,
        *(settings, rows, cuts, inputs.g, Output((chunks, heads), jnp.float32)),
        programs=chunks * ceil_div(heads, _HEADS),
    )
    *_, reach = launch(
        _delta_rule_horizon,
        *(settings, rows, cuts, sums, Output((cuts.total, heads), jnp.int32)),
        programs=cuts.total * heads,
        warps=8,
    )
    if not settings.normalize:
        checkers = ceil_div(cuts.piece, 2 * _KEYS)
        *_, reach = launch(
            _delta_rule_growth,
            *(settings, rows, cuts, checkers, inputs.k, inputs.beta, InPlace(reach)),
            programs=cuts.total * heads * checkers,
        )
    return reach


def _next_to(cuts: Cuts, cut: Index, length: Index, done: Index, size: int) -> Span:
    """Of the `length` tokens before a cut, up to `size` after the `done` nearest ones."""
    count = jnp.minimum(length - done, size)
    return Span(cut + done if cuts.reverse else cut - done - count, size, count)


def _delta_rule_decays(settings: Settings, rows: Rows, cuts: Cuts, g_ref: Ref, out: Ref) -> None:
    size, chunks = settings.chunk, ceil_div(cuts.piece, settings.chunk)
    distance, index, number = program_index(chunks, cuts.total)
    heads = block(number, _HEADS, settings.value_heads)

    def add_up(sequence: Sequence, cut: Index) -> None:
        length, _ = cuts.before(sequence, cut)
        g = load_float(g_ref, _next_to(cuts, cut, length, distance * size, size), heads)
        total = jnp.sum(jnp.where(g < FORGOTTEN, FORGOTTEN, g), axis=0)
        store(out, index * chunks + distance, heads, value=total)

    cuts.visit(rows, index, add_up)


def _delta_rule_horizon(settings: Settings, rows: Rows, cuts: Cuts, sums: Ref, out: Ref) -> None:
    (head, index), size = program_index(settings.value_heads), settings.chunk
    chunks = ceil_div(cuts.piece, size)

    def search(sequence: Sequence, cut: Index) -> Index:
        def read_on(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            done, (decayed, reach) = i * _SEARCHED, carry
            by_chunk = load(sums, Span(index * chunks + done, _SEARCHED, chunks - done), head)
            forgets = decayed + jnp.cumsum(by_chunk) <= _NEGLIGIBLE - _MARGIN
            ends = (done + iota((_SEARCHED,), 0) + 1) * size
            reach = jnp.minimum(jnp.min(jnp.where(forgets, ends, reach)), reach)
            return decayed + jnp.sum(by_chunk), reach

        start = jnp.float32(0), cuts.full_reach(sequence, cut)
        return lax.fori_loop(0, ceil_div(chunks, _SEARCHED), read_on, start)[1]

    out[index, head] = cuts.visit(rows, index, search, otherwise=jnp.int32(0))


def _delta_rule_growth(
    settings: Settings,
    rows: Rows,
    cuts: Cuts,
    checkers: Index,
    k_ref: Ref,
    beta_ref: Ref,
    reach_ref: Ref,
) -> None:
    """A token stretches the state by at most |1 − β‖k‖²|.

    A program whose keys use up its share of the margin gives the cut its full reach. Others that
    see this early have nothing left to do, so the result does not depend on their order.
    """
    head, index, checker = program_index(settings.value_heads, cuts.total)
    reach = reach_ref[index, head]

    def check(sequence: Sequence, cut: Index) -> None:
        def add(i: Array, total: Array) -> Array:
            span = _next_to(cuts, cut, reach, (i * checkers + checker) * _KEYS, _KEYS)
            k = load_float(k_ref, span, settings.key_head(head), settings.keys)
            factor = jnp.abs(1 - load_float(beta_ref, span, head) * jnp.sum(k * k, axis=1))
            return total + jnp.log(jnp.maximum(factor, 1.0))

        full = cuts.full_reach(sequence, cut)

        @pl.when(reach < full)
        def _() -> None:
            reads = ceil_div(reach - checker * _KEYS, checkers * _KEYS)
            growth = jnp.sum(lax.fori_loop(0, reads, add, jnp.zeros(_KEYS)))
            sharing = jnp.minimum(ceil_div(reach, _KEYS), checkers)
            store(reach_ref, index, head, value=full, where=growth * sharing > _MARGIN)

    pl.when((checker * _KEYS < reach) & (reach <= cuts.piece))(
        lambda: cuts.visit(rows, index, check)
    )
