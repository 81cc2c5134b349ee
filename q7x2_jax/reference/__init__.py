"""The definition of each op: short, slow, and under the op's own name and arguments.

These are plain JAX functions that check nothing. They compute in float32, or in float64 when given
it, and have derivatives of every order and mode.
"""

from q7x2_jax._ops.conv.reference import causal_conv1d, causal_conv1d_update
from q7x2_jax._ops.delta_rule.reference import chunk_gated_delta_rule, recurrent_gated_delta_rule
from q7x2_jax._ops.gated_norm.reference import gated_rmsnorm
from q7x2_jax._ops.gating.reference import fused_gdn_gating
from q7x2_jax._ops.padding_mask.reference import apply_padding_mask
from q7x2_jax._ops.parametric_attention.reference import (
    parametric_attention,
    parametric_attention_pool,
)
from q7x2_jax._ops.patch_embed.reference import patch_embed, round_tf32
from q7x2_jax._ops.rope.reference import rope_cache, split_qkv_rmsnorm_rope

__all__ = [
    "apply_padding_mask",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "fused_gdn_gating",
    "gated_rmsnorm",
    "parametric_attention",
    "parametric_attention_pool",
    "patch_embed",
    "recurrent_gated_delta_rule",
    "rope_cache",
    "round_tf32",
    "split_qkv_rmsnorm_rope",
]
