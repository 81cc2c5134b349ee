"""q7x2 for programs that were written for flash-linear-attention (FLA).

`install()` makes FLA's own functions run on q7x2. Or, without FLA, replace
`from fla.ops.gated_delta_rule import ...` and `from fla.ops.kda import ...` by
`from torch_bridge.fla import ...`, which has the signatures of FLA 0.6.
"""

from torch_bridge.fla._gated_delta_rule import (
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
)
from torch_bridge.fla._install import calls, install, uninstall
from torch_bridge.fla._kda import chunk_kda, fused_recurrent_kda

__all__ = [
    "calls",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "install",
    "uninstall",
]
