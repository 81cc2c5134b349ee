"""Recomputes an ill-conditioned chunk's T as a bfloat16 tile and its remainder.

The consumers do this. The producers limit the kernel's speed and have no spare registers, so
even a branch that they never take would slow it by a tenth.

Whether a chunk is refined depends on its later tokens. For the same bits, only the rows that are
ill-conditioned themselves change. Each of those is sure to have marked its chunk.
"""

import jax.numpy as jnp
from jax import lax

from pallas_kernels.delta_rule.common.numerics import ILL_CONDITIONED, NORM_EPSILON
from pallas_kernels.delta_rule.head_gate.hopper.decay import weigh
from pallas_kernels.delta_rule.head_gate.hopper.ring import HeadRing, Vector
from pallas_kernels.delta_rule.scan.hopper.inverse import invert_compensated
from pallas_kernels.delta_rule.scan.hopper.pipeline import HALVES
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.mosaic.masks import lower_triangle
from pallas_kernels.mosaic.moves import load_tile, round_to_bfloat16, store_tile, sync
from pallas_kernels.mosaic.registers import materialize
from pallas_kernels.mosaic.tiles import to_bfloat16, widen, zeros
from pallas_kernels.mosaic.vectors import by_row, diagonal, load_vector
from pallas_kernels.mosaic.wgmma import Transposed, matmul
from pallas_kernels.runtime.launch import Index

_MARGIN = 1.02  # The producers sum a row in float16.


def refine(settings: Settings, shared: HeadRing, step: Index, *, has_queries: bool) -> None:
    """Replaces the chunk's T, and stores its remainder."""
    keys = [shared.key_tile(step, half) for half in HALVES]
    x_ref, a_ref = shared.matrix(step, scores=False), shared.remainder

    kk = matmul(*zip(keys, map(Transposed, keys), strict=True), factors=keys[0].dtype)
    c_ref, weights_ref = (shared.vector(step, x) for x in (Vector.LOG2_DECAY, Vector.WEIGHT))
    rows = load_vector(c_ref)
    if settings.normalize:
        rows += jnp.log2(lax.rsqrt(diagonal(kk) + NORM_EPSILON))
    options = {"dtype": jnp.float16, "negate": True, "with_remainder": True}
    minus_a, low = weigh(kk, lower_triangle(1), rows, c_ref, weights_ref, **options)
    if settings.invariant:
        plain, sums = materialize((load_tile(x_ref), jnp.sum(jnp.abs(widen(minus_a)), axis=1)))
        sync()
    invert_compensated(minus_a, low, x_ref, a_ref)
    if settings.invariant:
        sync()
        is_refined = by_row(sums) > _MARGIN * ILL_CONDITIONED
        for ref, otherwise in ((x_ref, widen(plain)), (a_ref, zeros())):
            store_tile(ref, to_bfloat16(jnp.where(is_refined, widen(load_tile(ref)), otherwise)))
    if keys[0].dtype == jnp.float16:
        for query in (False, True)[: 1 + has_queries]:
            for half in HALVES:
                round_to_bfloat16(shared.key_tile(step, half, query=query))
    sync(fence=True)
