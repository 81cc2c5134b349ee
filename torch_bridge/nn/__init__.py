"""torch modules on q7x2's ops."""

from torch_bridge.nn._gated_delta_net import GatedDeltaNet, GatedDeltaNetCache

__all__ = ["GatedDeltaNet", "GatedDeltaNetCache"]
