"""Flax NNX layers built on the fused ops."""

import importlib.util

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError('q7x2_jax.nn needs Flax: pip install "q7x2[flax]"', name="flax")

from q7x2_jax.nn._gated_delta_net import GatedDeltaNet, GatedDeltaNetCache
from q7x2_jax.nn._parametric_attention import ParametricAttention
from q7x2_jax.nn._patch_embed import PatchEmbed

__all__ = ["GatedDeltaNet", "GatedDeltaNetCache", "ParametricAttention", "PatchEmbed"]
