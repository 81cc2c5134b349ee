"""The delta rule and the convolution on rows that are cut along time, over a process group."""

from torch_bridge.parallel._conv import causal_conv1d
from torch_bridge.parallel._rule import chunk_gated_delta_rule

__all__ = ["causal_conv1d", "chunk_gated_delta_rule"]
