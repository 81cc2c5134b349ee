"""The preparing warpgroups: T, P and the tokens' factors, as in `delta_rule/prepare.py`."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.hopper.inverse import invert
from pallas_kernels.delta_rule.hopper.pipeline import (
    HALVES,
    KEY_SLOTS,
    MATRIX_SLOTS,
    Inputs,
    Place,
    Range,
    Shared,
    Vector,
    barrier,
)
from pallas_kernels.delta_rule.settings import FORGOTTEN, NORM_EPSILON, Settings
from pallas_kernels.launch import Index
from pallas_kernels.warpgroup import (
    SIDE,
    by_row,
    indices,
    products,
    transposed,
)
from pallas_kernels.warpgroup_moves import Window, clear_rows


def prepare_range(
    settings: Settings, inputs: Inputs, tokens: Range, head: Index, shared: Shared, parity: Index
) -> None:
    """Takes every other chunk, and fetches the keys of the one after it."""

    def fetch(step: Index, place: Place) -> None:
        @pl.when(place.position < tokens.stop)
        def _() -> None:
            for is_query, ref in enumerate(x for x in (inputs.k, inputs.q) if x is not None):
                for half in HALVES:
                    plgpu.copy_gmem_to_smem(
                        ref.at[
                            pl.ds(place.position, SIDE),
                            settings.key_head(head),
                            pl.ds(half * SIDE, SIDE),
                        ],
                        shared.keys[1].at[lax.rem(step, KEY_SLOTS), is_query, half],
                        barrier(shared.keys_arrived, step),
                    )

    def body(carry: tuple[Array, Place]) -> tuple[Array, Place]:
        step, place = carry
        following = tokens.after(place)
        g, beta = (
            Window(ref, (place.position, head), (0,)).read(place.tokens)
            for ref in (inputs.g, inputs.beta)
        )
        pl.when(step >= MATRIX_SLOTS)(
            lambda: plgpu.barrier_wait(barrier(shared.consumed, step - MATRIX_SLOTS))
        )
        fetch(step + 1, following)
        _prepare_chunk(settings, inputs.q is not None, shared, step, place, g, beta)
        plgpu.barrier_arrive(barrier(shared.prepared, step))
        return step + 2, tokens.after(following)

    first = tokens.piece_at(tokens.begin)
    pl.when(parity == 0)(lambda: fetch(parity, first))
    own = lax.cond(parity == 0, lambda: first, lambda: tokens.after(first))
    lax.while_loop(lambda carry: carry[1].position < tokens.stop, body, (parity, own))


def _prepare_chunk(
    settings: Settings,
    with_scores: bool,
    shared: Shared,
    step: Index,
    place: Place,
    g: Array,
    beta: Array,
) -> None:
    def gram(left_is_query: bool, right_is_query: bool, **options: Any) -> Array:
        left, right = (
            [shared.key_tile(step, half, query=query) for half in HALVES]
            for query in (left_is_query, right_is_query)
        )
        return products(*zip(left, map(transposed, right), strict=True), **options)

    def inverse_norms(gram: Array) -> Array:
        return lax.rsqrt(
            jnp.sum(jnp.where(indices(0) == indices(1), gram, 0.0), axis=1) + NORM_EPSILON
        )

    def weighted(gram: Array, row_factors: Any, visible: Array) -> Array:
        exponent = by_row(c) - shared.columns(step, Vector.LOG2_DECAY)
        weights = jnp.exp2(jnp.where(visible, exponent, -jnp.inf)) * shared.columns(
            step, Vector.WEIGHT
        )
        gram *= row_factors if isinstance(row_factors, float) else by_row(row_factors)
        return gram * weights

    def share_gates() -> None:
        shared.vector(step, Vector.GATE)[...] = jnp.where(g < FORGOTTEN, FORGOTTEN, g) * math.log2(
            math.e
        )
        plgpu.commit_smem()

    plgpu.barrier_wait(barrier(shared.keys_arrived, step))

    @pl.when(place.tokens < SIDE)
    def _() -> None:  # The next sequence's keys may be NaN. Its queries reach only its outputs.
        for half in HALVES:
            clear_rows(shared.keys[1].at[lax.rem(step, KEY_SLOTS), 0, half], place.tokens)
        plgpu.commit_smem()

    query_scale: Any = settings.scale
    if with_scores and settings.normalize:
        query_scale *= inverse_norms(gram(True, True))
    kk = gram(False, False, meanwhile=share_gates)
    key_scale = inverse_norms(kk) if settings.normalize else None

    def over_norm(x: Array) -> Array:
        return x if key_scale is None else x * key_scale

    # Both sums add in one order, so that the last token's decay is exactly 1.
    gates = shared.columns(step, Vector.GATE)
    c, c_last = (
        jnp.sum(jnp.where(indices(0) >= indices(1), gates, 0.0), axis=1),
        jnp.sum(gates, axis=1),
    )
    vectors = {
        Vector.QUERY_READ: jnp.exp2(c) * query_scale,
        Vector.KEY_READ: over_norm(-jnp.exp2(c)),
        Vector.KEY_WRITE: over_norm(jnp.exp2(c_last - c) * beta),
        Vector.DECAY: jnp.exp2(c_last),
        Vector.LOG2_DECAY: c,
        Vector.WEIGHT: over_norm(beta),
    }
    for which, value in vectors.items():
        shared.vector(step, which)[...] = value
    plgpu.commit_smem()

    minus_a = weighted(kk, -1.0 if key_scale is None else -key_scale, indices(0) > indices(1))
    scratch = (shared.matrix(step, scores=x, as_float16=True) for x in (False, True))
    inverse = invert(minus_a.astype(jnp.float16), *scratch)
    plgpu.commit_smem()  # All warps are through with the slots' earlier contents.
    slot = shared.matrix(step, scores=False)
    slot[...] = inverse.astype(jnp.float32).astype(slot.dtype)
    if with_scores:
        scores = weighted(gram(True, False), query_scale, indices(0) >= indices(1))
        shared.matrix(step, scores=True)[...] = scores.astype(slot.dtype)
    plgpu.commit_smem()
