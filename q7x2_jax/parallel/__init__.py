"""The delta rule and the convolution on sequences that are cut along time, inside `shard_map`."""

from q7x2_jax.parallel import _summary  # noqa: F401
from q7x2_jax.parallel._conv import causal_conv1d
from q7x2_jax.parallel._rule import chunk_gated_delta_rule

__all__ = ["causal_conv1d", "chunk_gated_delta_rule"]
