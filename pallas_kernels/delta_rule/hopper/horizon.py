"""A small Triton kernel that finds each cut's horizon, where its summary has to start.

The gates say how many chunks it takes to forget. Keys that are not normalised can grow the state
faster than it decays, so the kernel also checks those chunks' keys.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, ceil_div, div, iota, load_float, pick, program_index
from pallas_kernels.delta_rule.common.settings import FORGOTTEN, Settings
from pallas_kernels.delta_rule.triton.pieces import cuts_in_row, with_cut
from pallas_kernels.runtime.launch import Index, Ref

_HORIZON = 32  # Chunks next to a cut that are searched.
_NEGLIGIBLE = -16.0  # The log of a share of the state that 16-bit products would not notice.
_KEYS = 512  # Read at a time.
_MARGIN = 1.0  # Forgetting beyond what is needed, to allow for a few long keys.


def delta_rule_horizon(
    reverse: bool,
    settings: Settings,
    rows: Rows,
    piece: Index,
    inputs: tuple[Ref, ...],
    reach_ref: Ref,
    forgets_ref: Ref,
) -> None:
    k_ref, g_ref, beta_ref = inputs
    head, number, row = program_index(settings.value_heads, cuts_in_row(rows, piece))
    size = settings.chunk

    def search(sequence: Sequence, cut: Index) -> None:
        length = jnp.minimum(piece, sequence.end - cut) if reverse else piece
        shape, chunks = (_HORIZON, size), ceil_div(length, size)
        distance = iota(shape, 0) * size + iota(shape, 1)
        near = jnp.minimum(distance, length - 1)
        g = g_ref[cut + near if reverse else cut - 1 - near, head].astype(jnp.float32)
        g = jnp.where(distance < length, g, 0.0)
        decay = jnp.cumsum(jnp.sum(jnp.where(g < FORGOTTEN, FORGOTTEN, g), axis=1))
        lengths = iota((_HORIZON,), 0) + 1
        needed = jnp.min(jnp.where(decay <= _NEGLIGIBLE - _MARGIN, lengths, chunks + 1))
        forgets, tokens = needed <= chunks, jnp.minimum(needed * size, length)

        def stretch(i: Array, total: Array) -> Array:
            """A token stretches the state by at most |1 − β‖k‖²|."""
            span = Span((cut if reverse else cut - tokens) + i * _KEYS, _KEYS, tokens - i * _KEYS)
            k = load_float(k_ref, span, settings.key_head(head), settings.keys)
            factor = jnp.abs(1 - load_float(beta_ref, span, head) * jnp.sum(k * k, axis=1))
            return total + jnp.log(jnp.maximum(factor, 1.0))

        if not settings.normalize:
            reads = pick(forgets, ceil_div(tokens, _KEYS), 0)
            growth = lax.fori_loop(0, reads, stretch, jnp.zeros(_KEYS))
            forgets &= jnp.sum(growth) <= _MARGIN
        reach_ref[div(cut, piece), head] = pick(forgets, tokens, length)
        forgets_ref[div(cut, piece), head] = pick(forgets, 1, 0)

    with_cut(rows, row, number, piece, search)
