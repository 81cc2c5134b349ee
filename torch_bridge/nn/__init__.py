"""torch modules on q7x2's ops."""

from torch_bridge.nn._delta_layer import GatedDeltaNetCache
from torch_bridge.nn._gated_delta_net import GatedDeltaNet
from torch_bridge.nn._kimi_delta_attention import KimiDeltaAttention
from torch_bridge.nn._parametric_attention import ParametricAttention
from torch_bridge.nn._patch_embed import OasisPatchEmbed

__all__ = [
    "GatedDeltaNet",
    "GatedDeltaNetCache",
    "KimiDeltaAttention",
    "OasisPatchEmbed",
    "ParametricAttention",
]
