"""The definition of each op: short, slow, and under the op's own name and arguments.

These are plain JAX functions that check nothing. They compute in float32, or in float64 when given
it, and have derivatives of every order and mode.
"""

from q7x2_jax.reference._delta_rule import chunk_gated_delta_rule

__all__ = ["chunk_gated_delta_rule"]
