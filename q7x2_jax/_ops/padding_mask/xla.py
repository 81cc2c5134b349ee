"""The padding mask in plain JAX."""

import jax.numpy as jnp
from jax import Array

from q7x2_jax._core.refusals import refused_by_mask


def padding_mask(x: Array, mask: Array, total: Array | None) -> tuple[Array]:
    refused = refused_by_mask(mask, total)[:, None, None]
    kept = mask[:, mask.shape[1] - x.shape[1] :, None].astype(bool) | refused
    # A product, so that a refused row's gradient is NaN too.
    return (jnp.where(kept, x * jnp.where(refused, jnp.nan, 1).astype(x.dtype), 0),)
