"""torch modules on q7x2's ops."""

from torch_bridge.nn._gated_delta_net import GatedDeltaNet, GatedDeltaNetCache
from torch_bridge.nn._parametric_attention import ParametricAttention
from torch_bridge.nn._patch_embed import OasisPatchEmbed

__all__ = ["GatedDeltaNet", "GatedDeltaNetCache", "OasisPatchEmbed", "ParametricAttention"]
