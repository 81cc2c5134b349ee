"""The padding mask's definition."""

import jax.numpy as jnp
from jax import Array

from q7x2_jax._ops.common.reference import nan_factor


def apply_padding_mask(hidden_states: Array, attention_mask: Array) -> Array:
    """0 for the tokens that the mask's last T columns hide."""
    batch, length, _ = hidden_states.shape
    columns = attention_mask.shape[-1]
    mask = attention_mask.reshape(batch, columns)
    # A row of zeros has no padding if the mask is additive, which a negative value shows.
    # Float zeros alone may be either kind of mask.
    is_float = jnp.issubdtype(mask.dtype, jnp.floating)
    is_binary = jnp.all(mask >= 0) & (jnp.any(mask == 1) | (not is_float))
    is_valid = jnp.all((mask == 0) | (mask == 1), axis=1)
    is_valid &= jnp.any(mask == 1, axis=1) | is_binary
    kept = (mask[:, columns - length :] == 1) | ~is_valid[:, None]
    return jnp.where(kept[:, :, None], hidden_states * nan_factor(~is_valid, hidden_states), 0)
