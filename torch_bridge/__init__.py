"""q7x2's ops for torch, and a bridge for any other JAX function.

Importing this package registers the ops under `torch.ops.q7x2`.
"""

from q7x2_jax._core.extras import needs

with needs("torch", "torch_bridge"):
    import torch  # noqa: F401

from torch_bridge import _markers, _tensorcast, fla, nn  # noqa: F401
from torch_bridge._estimate import estimate
from torch_bridge._exchange import to_jax, to_torch
from torch_bridge._ops import (
    apply_padding_mask,
    causal_conv1d,
    causal_conv1d_update,
    chunk_gated_delta_rule,
    cu_seqlens_from_segment_ids,
    fused_gdn_gating,
    gated_rmsnorm,
    parametric_attention,
    parametric_attention_pool,
    patch_embed,
    recurrent_gated_delta_rule,
    round_tf32,
    split_qkv_rmsnorm_rope,
)
from torch_bridge._rope_cache import rope_cache
from torch_bridge._streams import streams
from torch_bridge._transformers import patch_transformers
from torch_bridge._user_ops import jax_op

__all__ = [
    "apply_padding_mask",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "cu_seqlens_from_segment_ids",
    "estimate",
    "fla",
    "fused_gdn_gating",
    "gated_rmsnorm",
    "jax_op",
    "nn",
    "parametric_attention",
    "parametric_attention_pool",
    "patch_embed",
    "patch_transformers",
    "recurrent_gated_delta_rule",
    "rope_cache",
    "round_tf32",
    "split_qkv_rmsnorm_rope",
    "streams",
    "to_jax",
    "to_torch",
]
