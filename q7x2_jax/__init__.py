"""Fused GPU kernels for hybrid linear-attention models, as JAX functions."""

from q7x2_jax import reference
from q7x2_jax._dispatch import FallbackWarning
from q7x2_jax._ops.chunk_rule import chunk_gated_delta_rule

__all__ = ["FallbackWarning", "chunk_gated_delta_rule", "reference"]
