"""q7x2's ops for torch, and a bridge for any other JAX function.

Importing this package registers the ops under `torch.ops.q7x2`.
"""

from q7x2_jax._core.extras import needs

with needs("torch", "torch_bridge"):
    import torch  # noqa: F401

from torch_bridge import _markers, _ops, _tensorcast, fla, nn, parallel  # noqa: F401
from torch_bridge._estimate import estimate
from torch_bridge._exchange import to_jax, to_torch
from torch_bridge._ops import *  # noqa: F403
from torch_bridge._rope_cache import rope_cache
from torch_bridge._streams import streams
from torch_bridge._transformers import patch_transformers
from torch_bridge._user_ops import jax_op

__all__ = [
    "estimate",
    "fla",
    "jax_op",
    "nn",
    "parallel",
    "patch_transformers",
    "rope_cache",
    "streams",
    "to_jax",
    "to_torch",
]
__all__ += _ops.__all__
