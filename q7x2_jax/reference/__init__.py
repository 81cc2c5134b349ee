"""The definition of each op: short, slow, and under the op's own name and arguments.

These are plain JAX functions that check nothing. They compute in float32, or in float64 when given
it, and have derivatives of every order and mode.
"""

from q7x2_jax._ops.conv.reference import causal_conv1d as causal_conv1d
from q7x2_jax._ops.conv.reference import causal_conv1d_update as causal_conv1d_update
from q7x2_jax._ops.delta_rule.reference import chunk_gated_delta_rule as chunk_gated_delta_rule
from q7x2_jax._ops.delta_rule.reference import (
    recurrent_gated_delta_rule as recurrent_gated_delta_rule,
)
from q7x2_jax._ops.gated_norm.reference import gated_rmsnorm as gated_rmsnorm
from q7x2_jax._ops.gating.reference import fused_gdn_gating as fused_gdn_gating
from q7x2_jax._ops.padding_mask.reference import apply_padding_mask as apply_padding_mask
from q7x2_jax._ops.parametric_attention.reference import (
    parametric_attention as parametric_attention,
)
from q7x2_jax._ops.parametric_attention.reference import (
    parametric_attention_pool as parametric_attention_pool,
)
from q7x2_jax._ops.patch_embed.reference import patch_embed as patch_embed
from q7x2_jax._ops.patch_embed.reference import round_tf32 as round_tf32
from q7x2_jax._ops.rope.reference import rope_cache as rope_cache
from q7x2_jax._ops.rope.reference import split_qkv_rmsnorm_rope as split_qkv_rmsnorm_rope

__all__ = [name for name in dir() if name[0] != "_"]
