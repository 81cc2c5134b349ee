"""Flax NNX layers built on the fused ops."""

from q7x2_jax._core.extras import needs

with needs("flax", "q7x2_jax.nn"):
    from flax import nnx  # noqa: F401

from q7x2_jax._blocks.linear_attention import GatedDeltaNetCache
from q7x2_jax.nn._gated_delta_net import GatedDeltaNet
from q7x2_jax.nn._kimi_delta_attention import KimiDeltaAttention
from q7x2_jax.nn._parametric_attention import ParametricAttention
from q7x2_jax.nn._patch_embed import PatchEmbed

__all__ = [
    "GatedDeltaNet",
    "GatedDeltaNetCache",
    "KimiDeltaAttention",
    "ParametricAttention",
    "PatchEmbed",
]
