"""Recomputes a crowded chunk's T as two bfloat16 parts; see `settings.CROWDED`.

The scanning warpgroups do this. The preparing ones limit the kernel's speed and have no spare
registers, so even a branch that they never take would slow it by a tenth.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.delta_rule.common.settings import NORM_EPSILON, Settings
from pallas_kernels.delta_rule.hopper.decay import weigh
from pallas_kernels.delta_rule.hopper.inverse import invert
from pallas_kernels.delta_rule.hopper.pipeline import HALVES, Shared, Vector
from pallas_kernels.mosaic.moves import load_tile, round_to_bfloat16, store_tile, sync
from pallas_kernels.mosaic.products import Transposed, add_products, products
from pallas_kernels.mosaic.tiles import (
    diagonal,
    load_vector,
    lower_triangle,
    remainder,
    to_bfloat16,
    widen,
)
from pallas_kernels.runtime.launch import Index, Ref


def refine(settings: Settings, shared: Shared, step: Index, *, has_queries: bool) -> None:
    """Replaces the chunk's T, and stores its remainder."""
    keys = [shared.key_tile(step, half) for half in HALVES]
    x_ref, a_ref = shared.matrix(step, scores=False), shared.remainder

    kk = products(*zip(keys, map(Transposed, keys), strict=True), factors=keys[0].dtype)
    c_ref, weights_ref = (shared.vector(step, x) for x in (Vector.LOG2_DECAY, Vector.WEIGHT))
    rows = load_vector(c_ref)
    if settings.normalize:
        rows += jnp.log2(lax.rsqrt(diagonal(kk) + NORM_EPSILON))
    options = {"dtype": jnp.float16, "negate": True, "with_remainder": True}
    minus_a, low = weigh(kk, lower_triangle(1), rows, c_ref, weights_ref, **options)
    invert_in_two_parts(minus_a, low, x_ref, a_ref)
    if keys[0].dtype == jnp.float16:
        for query in (False, True)[: 1 + has_queries]:
            for half in HALVES:
                round_to_bfloat16(shared.key_tile(step, half, query=query))
    sync(fence=True)


def invert_in_two_parts(minus_a: Array, low: Array, x_ref: Ref, a_ref: Ref) -> None:
    """Takes −a as two float16 parts, and leaves T's in the two tiles. It takes a Newton step."""

    def x() -> Array:
        return widen(load_tile(x_ref, jnp.float16))

    inverse = invert(minus_a, x_ref, a_ref)
    sync()
    store_tile(x_ref, inverse)
    sync(fence=True)
    # X (2I − (I + a) X), with no identity to hold in registers.
    (product,) = add_products((-x(), (a_ref, x_ref), (low, x_ref)), factors=jnp.float16)
    sync()
    store_tile(a_ref, product.astype(jnp.float16))
    sync(fence=True)
    (exact,) = add_products((2 * x(), (x_ref, a_ref)), factors=jnp.float16)
    sync()
    store_tile(x_ref, to_bfloat16(exact))
    store_tile(a_ref, remainder(exact))
