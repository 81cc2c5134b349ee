"""q7x2's ops for torch, and a bridge for any other JAX function.

Importing this package registers the ops under `torch.ops.q7x2`.
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'torch_bridge needs torch. Install it with: pip install "q7x2[torch]"', name="torch"
    ) from error

from torch_bridge._exchange import to_jax, to_torch
from torch_bridge._ops import chunk_gated_delta_rule
from torch_bridge._user_ops import jax_op

__all__ = ["chunk_gated_delta_rule", "jax_op", "to_jax", "to_torch"]
