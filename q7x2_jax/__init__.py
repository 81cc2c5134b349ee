"""Fused GPU kernels for hybrid linear-attention models, as JAX functions."""

import importlib
from typing import TYPE_CHECKING

from q7x2_jax import cost as cost
from q7x2_jax import markers as markers
from q7x2_jax import parallel as parallel
from q7x2_jax import reference as reference
from q7x2_jax import shapes as shapes
from q7x2_jax._core.dispatch import FallbackWarning as FallbackWarning
from q7x2_jax._ops.conv.op import causal_conv1d as causal_conv1d
from q7x2_jax._ops.conv.op import causal_conv1d_update as causal_conv1d_update
from q7x2_jax._ops.delta_rule.chunked import chunk_gated_delta_rule as chunk_gated_delta_rule
from q7x2_jax._ops.delta_rule.recurrent import (
    recurrent_gated_delta_rule as recurrent_gated_delta_rule,
)
from q7x2_jax._ops.gated_norm.op import gated_rmsnorm as gated_rmsnorm
from q7x2_jax._ops.gating.op import fused_gdn_gating as fused_gdn_gating
from q7x2_jax._ops.mixer import op as _mixer  # noqa: F401
from q7x2_jax._ops.padding_mask.op import apply_padding_mask as apply_padding_mask
from q7x2_jax._ops.parametric_attention.op import parametric_attention as parametric_attention
from q7x2_jax._ops.parametric_attention.op import (
    parametric_attention_pool as parametric_attention_pool,
)
from q7x2_jax._ops.patch_embed.op import patch_embed as patch_embed
from q7x2_jax._ops.patch_embed.op import round_tf32 as round_tf32
from q7x2_jax._ops.products import row as _row  # noqa: F401
from q7x2_jax._ops.rope.op import rope_cache as rope_cache
from q7x2_jax._ops.rope.op import split_qkv_rmsnorm_rope as split_qkv_rmsnorm_rope
from q7x2_jax._ops.segments.op import cu_seqlens_from_segment_ids as cu_seqlens_from_segment_ids
from q7x2_jax._prefixes import PrefixTree as PrefixTree
from q7x2_jax._prefixes import pack_prefixes as pack_prefixes

__all__ = [name for name in dir() if name[0] != "_" and name not in ("importlib", "TYPE_CHECKING")]

if TYPE_CHECKING:
    from q7x2_jax import models as models
    from q7x2_jax import nn as nn
else:

    def __getattr__(name: str) -> object:
        # These need Flax, which is optional and slow to import.
        if name in ("models", "nn"):
            return importlib.import_module(f"q7x2_jax.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
