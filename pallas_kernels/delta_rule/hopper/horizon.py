"""Small Triton kernels that find each cut's reach, where its summary has to start.

The gates say how many chunks it takes to forget. Keys that are not normalised can grow the state
faster than it decays, so a second kernel then checks those chunks' keys.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, ceil_div, iota, load_float, program_index, store
from pallas_kernels.delta_rule.common.cuts import Cuts
from pallas_kernels.delta_rule.common.settings import FORGOTTEN, Settings
from pallas_kernels.delta_rule.hopper.pipeline import RuleInputs
from pallas_kernels.runtime.launch import Index, InPlace, Output, Ref, launch

_SEARCHED = 32  # Chunks whose gates are read at a time.
_NEGLIGIBLE = -16.0  # The log of a share of the state that 16-bit products would not notice.
_KEYS = 256  # That a program checks at a time.
_CHECKERS = 8  # Programs for a cut.
_MARGIN = 1.0  # Forgetting beyond what is needed, to allow for a few long keys.


def find_reach(settings: Settings, rows: Rows, cuts: Cuts, inputs: RuleInputs) -> Array:
    """`[cuts, Hv]`, with 0 where a stretch has no cut."""
    places = cuts.total * settings.value_heads
    *_, reach = launch(
        _delta_rule_horizon,
        *(settings, rows, cuts, inputs.g, Output((cuts.total, settings.value_heads), jnp.int32)),
        programs=places,
        warps=16,
    )
    if not settings.normalize:
        *_, reach = launch(
            _delta_rule_growth,
            *(settings, rows, cuts, inputs.k, inputs.beta, InPlace(reach)),
            programs=places * _CHECKERS,
            warps=8,
        )
    return reach


def _delta_rule_horizon(settings: Settings, rows: Rows, cuts: Cuts, g_ref: Ref, out: Ref) -> None:
    head, index = program_index(settings.value_heads)
    shape = (_SEARCHED, settings.chunk)

    def search(sequence: Sequence, cut: Index) -> Index:
        length, _ = cuts.before(sequence, cut)

        def read_on(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            done, decayed, reach = carry
            distance = done + iota(shape, 0) * settings.chunk + iota(shape, 1)
            near = jnp.minimum(distance, length - 1)
            g = g_ref[cut + near if cuts.reverse else cut - 1 - near, head].astype(jnp.float32)
            g = jnp.where(distance < length, g, 0.0)
            by_chunk = jnp.sum(jnp.where(g < FORGOTTEN, FORGOTTEN, g), axis=1)
            forgets = decayed + jnp.cumsum(by_chunk) <= _NEGLIGIBLE - _MARGIN
            ends = done + (iota((_SEARCHED,), 0) + 1) * settings.chunk
            reach = jnp.minimum(jnp.min(jnp.where(forgets, ends, reach)), reach)
            return done + _SEARCHED * settings.chunk, decayed + jnp.sum(by_chunk), reach

        start = jnp.int32(0), jnp.float32(0), cuts.full_reach(sequence, cut)
        return lax.while_loop(lambda x: x[0] < jnp.minimum(x[2], length), read_on, start)[2]

    out[index, head] = cuts.visit(rows, index, search, otherwise=jnp.int32(0))


def _delta_rule_growth(
    settings: Settings, rows: Rows, cuts: Cuts, k_ref: Ref, beta_ref: Ref, reach_ref: Ref
) -> None:
    """A token stretches the state by at most |1 − β‖k‖²|.

    A program whose keys use up its share of the margin gives the cut its full reach. Others that
    see this early have nothing left to do, so the result does not depend on their order.
    """
    head, index, checker = program_index(settings.value_heads, cuts.total)
    reach = reach_ref[index, head]

    def check(sequence: Sequence, cut: Index) -> None:
        def add(i: Array, total: Array) -> Array:
            done = (i * _CHECKERS + checker) * _KEYS
            span = Span((cut if cuts.reverse else cut - reach) + done, _KEYS, reach - done)
            k = load_float(k_ref, span, settings.key_head(head), settings.keys)
            factor = jnp.abs(1 - load_float(beta_ref, span, head) * jnp.sum(k * k, axis=1))
            return total + jnp.log(jnp.maximum(factor, 1.0))

        full = cuts.full_reach(sequence, cut)

        @pl.when(reach < full)
        def _() -> None:
            reads = ceil_div(reach - checker * _KEYS, _CHECKERS * _KEYS)
            growth = jnp.sum(lax.fori_loop(0, reads, add, jnp.zeros(_KEYS)))
            store(reach_ref, index, head, value=full, where=growth > _MARGIN / _CHECKERS)

    pl.when((checker * _KEYS < reach) & (reach <= cuts.piece))(
        lambda: cuts.visit(rows, index, check)
    )
