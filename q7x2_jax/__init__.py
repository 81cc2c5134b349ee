"""Fused GPU kernels for hybrid linear-attention models, as JAX functions."""

import importlib
from typing import TYPE_CHECKING

from q7x2_jax import cost, markers, parallel, reference, shapes
from q7x2_jax._core.dispatch import FallbackWarning
from q7x2_jax._ops.conv.op import causal_conv1d, causal_conv1d_update
from q7x2_jax._ops.delta_rule.chunked import chunk_gated_delta_rule
from q7x2_jax._ops.delta_rule.recurrent import recurrent_gated_delta_rule
from q7x2_jax._ops.gated_norm.op import gated_rmsnorm
from q7x2_jax._ops.gating.op import fused_gdn_gating
from q7x2_jax._ops.padding_mask.op import apply_padding_mask
from q7x2_jax._ops.parametric_attention.op import parametric_attention, parametric_attention_pool
from q7x2_jax._ops.patch_embed.op import patch_embed, round_tf32
from q7x2_jax._ops.rope.op import rope_cache, split_qkv_rmsnorm_rope
from q7x2_jax._ops.segments.op import cu_seqlens_from_segment_ids

__all__ = [
    "FallbackWarning",
    "apply_padding_mask",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "cost",
    "cu_seqlens_from_segment_ids",
    "fused_gdn_gating",
    "gated_rmsnorm",
    "markers",
    "parallel",
    "parametric_attention",
    "parametric_attention_pool",
    "patch_embed",
    "recurrent_gated_delta_rule",
    "reference",
    "rope_cache",
    "round_tf32",
    "shapes",
    "split_qkv_rmsnorm_rope",
]

if TYPE_CHECKING:
    from q7x2_jax import nn as nn
else:

    def __getattr__(name: str) -> object:
        # The layers need Flax, which is optional and slow to import.
        if name == "nn":
            return importlib.import_module("q7x2_jax.nn")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
