# Written by `make stubs`, from the signatures of the JAX ops.
from typing import Literal

from torch import Tensor

__all__ = [
    "apply_padding_mask",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "cu_seqlens_from_segment_ids",
    "fused_gdn_gating",
    "gated_rmsnorm",
    "parametric_attention",
    "parametric_attention_pool",
    "patch_embed",
    "recurrent_gated_delta_rule",
    "round_tf32",
    "split_qkv_rmsnorm_rope",
]

def apply_padding_mask(
    hidden_states: Tensor,
    attention_mask: Tensor,
    *,
    implementation: Literal["triton", "mosaic", "xla"] | None = None,
) -> Tensor: ...
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    segment_ids: Tensor | None = None,
    activation: Literal["silu"] | None = "silu",
    implementation: Literal["triton", "mosaic", "xla"] | None = None,
) -> tuple[Tensor, Tensor | None]: ...
def causal_conv1d_split(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    parts: tuple[int, int, int],
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    activation: Literal["silu"] | None = "silu",
    implementation: Literal["triton", "mosaic", "xla"] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]: ...
def causal_conv1d_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = "silu",
    state_indices: Tensor | None = None,
    implementation: Literal["triton", "mosaic", "xla"] | None = None,
) -> tuple[Tensor, Tensor]: ...
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    segment_ids: Tensor | None = None,
    normalize_qk: bool = False,
    chunk_size: int = 64,
    implementation: Literal["triton", "mosaic", "xla"] | None = None,
) -> tuple[Tensor, Tensor | None]: ...
def cu_seqlens_from_segment_ids(segment_ids: Tensor, max_segments: int) -> Tensor: ...
def fused_gdn_gating(
    q: Tensor,
    k: Tensor,
    *,
    b: Tensor,
    a: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    implementation: Literal["triton", "mosaic", "xla"] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
def gated_rmsnorm(
    x: Tensor,
    z: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-06,
    activation: Literal["silu", "sigmoid"] = "silu",
    implementation: Literal["triton", "mosaic", "xla"] | None = None,
) -> Tensor: ...
def gdn_gates(
    b: Tensor,
    a: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    *,
    beta_scale: float = 1.0,
    implementation: Literal["triton", "mosaic", "xla"] | None = None,
) -> tuple[Tensor, Tensor]: ...
def parametric_attention(
    x: Tensor,
    query: Tensor,
    lengths: Tensor,
    *,
    keys: Tensor | None = None,
    logit_clip: float | None = None,
    implementation: Literal["triton", "mosaic", "xla"] | None = None,
) -> Tensor: ...
def parametric_attention_pool(
    x: Tensor,
    query: Tensor,
    lengths: Tensor,
    *,
    keys: Tensor | None = None,
    logit_clip: float | None = None,
    implementation: Literal["triton", "mosaic", "xla"] | None = None,
) -> Tensor: ...
def patch_embed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    precision: Literal["tf32", "tf32x3", "float32"] = "tf32",
    flatten: bool = True,
    implementation: Literal["triton", "mosaic", "xla"] | None = None,
) -> Tensor: ...
def recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    segment_ids: Tensor | None = None,
    normalize_qk: bool = False,
    state_indices: Tensor | None = None,
    implementation: Literal["triton", "mosaic", "xla"] | None = None,
) -> tuple[Tensor, Tensor | None]: ...
def round_tf32(x: Tensor, *, ties: Literal["even", "away"] = "even") -> Tensor: ...
def split_qkv_rmsnorm_rope(
    qkv: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    *,
    num_q_heads: int,
    num_kv_heads: int,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    eps: float = 1e-06,
    weight_offset: float = 0.0,
    interleaved: bool = False,
    implementation: Literal["triton", "mosaic", "xla"] | None = None,
) -> tuple[Tensor, Tensor, Tensor]: ...
