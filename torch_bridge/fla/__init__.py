"""The delta rules with the signatures of flash-linear-attention 0.6.

Replace `from fla.ops.gated_delta_rule import ...` and `from fla.ops.kda import ...` by
`from torch_bridge.fla import ...`.
"""

from torch_bridge.fla._gated_delta_rule import (
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
)
from torch_bridge.fla._kda import chunk_kda, fused_recurrent_kda

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
]
