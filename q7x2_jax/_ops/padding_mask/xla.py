"""The padding mask in plain JAX."""

import jax.numpy as jnp
from jax import Array


def padding_mask(x: Array, mask: Array) -> tuple[Array]:
    return (jnp.where(mask[:, mask.shape[1] - x.shape[1] :, None].astype(bool), x, 0),)
