"""torch modules on q7x2's ops."""

from torch_bridge.nn._gated_delta_net import GatedDeltaNet, GatedDeltaNetCache
from torch_bridge.nn._parametric_attention import ParametricAttention

__all__ = ["GatedDeltaNet", "GatedDeltaNetCache", "ParametricAttention"]
