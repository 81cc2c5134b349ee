"""Recomputes an ill-conditioned chunk's T as a bfloat16 tile and its remainder.

The consumers do this. The producers limit the kernel's speed and have no spare registers, so
even a branch that they never take would slow it by a tenth.
"""

import jax.numpy as jnp
from jax import lax

from pallas_kernels.delta_rule.common.numerics import NORM_EPSILON
from pallas_kernels.delta_rule.head_gate.hopper.decay import weigh
from pallas_kernels.delta_rule.head_gate.hopper.ring import HeadRing, Vector
from pallas_kernels.delta_rule.scan.hopper.inverse import invert_compensated
from pallas_kernels.delta_rule.scan.hopper.pipeline import HALVES
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.mosaic.masks import lower_triangle
from pallas_kernels.mosaic.moves import round_to_bfloat16, sync
from pallas_kernels.mosaic.vectors import diagonal, load_vector
from pallas_kernels.mosaic.wgmma import Transposed, matmul
from pallas_kernels.runtime.launch import Index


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
    invert_compensated(minus_a, low, x_ref, a_ref)
    if keys[0].dtype == jnp.float16:
        for query in (False, True)[: 1 + has_queries]:
            for half in HALVES:
                round_to_bfloat16(shared.key_tile(step, half, query=query))
    sync(fence=True)
