"""The producers: T, P and the tokens' factors, as in `../triton/prepare.py`."""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.numerics import NORM_EPSILON, nan_if_growing
from pallas_kernels.delta_rule.head_gate.hopper.decay import log2_gates, weigh
from pallas_kernels.delta_rule.head_gate.hopper.ring import MATRIX_STAGES, HeadRing, Vector
from pallas_kernels.delta_rule.scan.hopper.inverse import invert, mark_if_ill_conditioned
from pallas_kernels.delta_rule.scan.hopper.pipeline import (
    HALVES,
    ChunkPlace,
    TokenRange,
    barrier,
    window,
)
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.mosaic.masks import lower_triangle
from pallas_kernels.mosaic.moves import Window, clear_rows, round_to_bfloat16, store_tile, sync
from pallas_kernels.mosaic.registers import unhoisted
from pallas_kernels.mosaic.vectors import accumulate, diagonal, load_vector, zero_vector
from pallas_kernels.mosaic.wgmma import Transposed, overlap
from pallas_kernels.runtime.launch import Index, Ref


def prepare_range(
    settings: Settings,
    inputs: Tokens,
    tokens: TokenRange,
    head: Index,
    crowded_ref: Ref | None,
    shared: HeadRing,
    parity: Index,
) -> None:
    """Prepares every second chunk, and meanwhile fetches the keys of its next one."""

    def fetch(step: Index, place: ChunkPlace) -> None:
        @pl.when(place.position < tokens.stop)
        def _() -> None:
            arrived = barrier(shared.keys_arrived, step)
            for (is_query, ref), half in itertools.product(enumerate((inputs.k, inputs.q)), HALVES):
                if ref is None:
                    plgpu.barrier_arrive(arrived)
                else:
                    source = window(ref, place.position, settings.key_head(head), half)
                    tile = shared.key_tile(step, half, query=bool(is_query))
                    plgpu.copy_gmem_to_smem(source, tile, arrived)

    def visit(step: Index, place: ChunkPlace, following: ChunkPlace) -> None:
        g, beta = (
            Window(ref, (place.position, head), (0,)).read(place.tokens).astype(jnp.float32)
            for ref in (inputs.g, inputs.beta)
        )
        pl.when(step >= MATRIX_STAGES)(
            lambda: plgpu.barrier_wait(barrier(shared.consumed, step - MATRIX_STAGES))
        )
        fetch(step + 1, following)
        _prepare_chunk(settings, inputs.q is not None, shared, step, place, g, beta)
        if crowded_ref is not None:
            flags = zero_vector() + shared.vector(step, Vector.ILL_CONDITIONED)[0]
            Window(crowded_ref, (place.position, head), (0,)).write(flags, 1)
        plgpu.barrier_arrive(barrier(shared.prepared, step))

    pl.when(parity == 0)(lambda: fetch(parity, tokens.split_at(tokens.begin)))
    tokens.for_every_second(parity, visit)


def _prepare_chunk(
    settings: Settings,
    with_scores: bool,
    shared: HeadRing,
    step: Index,
    place: ChunkPlace,
    g: Array,
    beta: Array,
) -> None:
    def gram(
        left_is_query: bool, right_is_query: bool, meanwhile: Callable[[], None] = lambda: None
    ) -> Array:
        left, right = (
            [shared.key_tile(step, half, query=query) for half in HALVES]
            for query in (left_is_query, right_is_query)
        )
        pairs = list(zip(left, map(Transposed, right), strict=True))
        return overlap([pairs], meanwhile, factors=left[0].dtype)[0][0]

    def inverse_norms(gram: Array) -> Array:
        return lax.rsqrt(diagonal(gram) + NORM_EPSILON)

    def weighted(gram: Array, row_factors: Array | None, depth: int, **options: Any) -> Array:
        rows = c if row_factors is None else c + jnp.log2(row_factors)
        vectors = (shared.vector(step, x) for x in (Vector.LOG2_DECAY, Vector.WEIGHT))
        return weigh(gram, lower_triangle(depth), rows, *vectors, **options)

    def share_gates() -> None:
        c_ref[...] = nan_if_growing(g, log2_gates(g))
        sync()
        accumulate(c_ref)
        sync()

    c_ref = shared.vector(step, Vector.LOG2_DECAY)
    plgpu.barrier_wait(barrier(shared.keys_arrived, step))

    copies = [
        shared.key_tile(step, half, query=query)
        for query in (False, True)[: 1 + with_scores]
        for half in HALVES
    ]

    @pl.when(place.tokens < SIDE)
    def _() -> None:  # The next sequence may hold NaN.
        for tile in copies:
            clear_rows(tile, place.tokens)
        sync(fence=True)

    def query_scale() -> Any:
        if not has_query_norms:
            return settings.scale
        return settings.scale * load_vector(shared.vector(step, Vector.QUERY_NORM))

    if has_query_norms := with_scores and settings.normalize:
        # The barrier keeps the compiler from overlapping two matmuls, which would not fit.
        shared.vector(step, Vector.QUERY_NORM)[...] = inverse_norms(gram(True, True))
        sync()
    kk = gram(False, False, meanwhile=share_gates)
    key_scale = inverse_norms(kk) if settings.normalize else None

    def over_norm(x: Array) -> Array:
        return x if key_scale is None else x * key_scale

    c, c_last = load_vector(c_ref), zero_vector() + c_ref[SIDE - 1]
    vectors = {
        Vector.QUERY_READ: jnp.exp2(c) * query_scale(),
        Vector.KEY_READ: over_norm(-jnp.exp2(c)),
        Vector.KEY_WRITE: over_norm(jnp.exp2(c_last - c) * beta),
        Vector.DECAY: jnp.exp2(c_last),
        Vector.WEIGHT: over_norm(beta),
        Vector.ILL_CONDITIONED: zero_vector(),
    }
    for which, value in vectors.items():
        shared.vector(step, which)[...] = value
    sync()

    minus_a = weighted(kk, key_scale, 1, dtype=jnp.float16, negate=True)
    flag = shared.vector(step, Vector.ILL_CONDITIONED)
    mark_if_ill_conditioned(minus_a, flag, every_row=settings.invariant)
    scratch = (shared.matrix(step, scores=x) for x in (False, True))
    inverse = unhoisted(lambda: invert(minus_a, *scratch))
    sync()  # All warps are done with the stage's earlier contents.
    store_tile(shared.matrix(step, scores=False), inverse.astype(jnp.float32).astype(jnp.bfloat16))
    if with_scores:
        options = {"dtype": jnp.bfloat16, "negate": settings.scale < 0}
        scores = weighted(gram(True, False), abs(query_scale()), 0, **options)
        store_tile(shared.matrix(step, scores=True), scores)
    if copies[0].dtype == jnp.float16:  # They meet the state, which needs bfloat16's range.
        sync()

        @pl.when(~shared.ill_conditioned(step))  # Otherwise `refine` needs them first.
        def _() -> None:
            for tile in copies:
                round_to_bfloat16(tile)

    sync(fence=True)
