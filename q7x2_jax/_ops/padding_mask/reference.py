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
    is_valid = jnp.all((mask == 0) | (mask == 1), axis=1)
    is_valid &= jnp.any(mask == 1, axis=1) | jnp.all(mask >= 0)
    kept = (mask[:, columns - length :] == 1) | ~is_valid[:, None]
    return jnp.where(kept[:, :, None], hidden_states * nan_factor(~is_valid, hidden_states), 0)
