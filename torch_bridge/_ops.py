"""The built-in ops."""

from collections.abc import Callable
from typing import Any

from q7x2_jax._ops.conv import op as conv
from q7x2_jax._ops.delta_rule import chunked as chunk_rule
from q7x2_jax._ops.delta_rule import recurrent as recurrent_rule
from q7x2_jax._ops.gated_norm import op as gated_norm
from q7x2_jax._ops.gating import op as gating
from q7x2_jax._ops.padding_mask import op as padding_mask
from q7x2_jax._ops.parametric_attention import op as ragged
from q7x2_jax._ops.patch_embed import op as patches
from q7x2_jax._ops.rope import op as rope
from q7x2_jax._ops.segments import op as segments
from torch_bridge._core.definition import Definition
from torch_bridge._core.register import register
from torch_bridge._general.buckets import Buckets, Kind


def _built_in(
    function: Callable[..., Any],
    describe: Callable[..., Any],
    *,
    private: bool = False,
    **traits: Any,
) -> Any:
    name = function.__name__
    op = register(Definition(f"q7x2::{'_' * private}{name}", function, describe, **traits))
    op.__doc__ = f"`q7x2_jax.{name}` on tensors.\n\n    {(op.__doc__ or '').split('Example:')[0]}"
    return op


def _tokens(*names: str) -> dict[str, Kind]:
    return dict.fromkeys(names, Kind.TOKENS)


_TOKENS, _STATES = Kind.TOKENS, Kind.STATES
_SEQUENCES = {"initial_state": _STATES, "cu_seqlens": Kind.OFFSETS, "state_indices": Kind.SLOTS}
_RULE: dict[str, Any] = {
    "activations": ("q", "k", "v"),
    "buckets": Buckets(_tokens("q", "k", "v", "g", "beta") | _SEQUENCES, (_TOKENS, _STATES)),
}

chunk_gated_delta_rule = _built_in(chunk_rule.chunk_gated_delta_rule, chunk_rule.describe, **_RULE)
recurrent_gated_delta_rule = _built_in(
    recurrent_rule.recurrent_gated_delta_rule,
    recurrent_rule.describe,
    pool="initial_state",
    **_RULE,
)
causal_conv1d = _built_in(
    conv.causal_conv1d,
    conv.describe,
    activations=("x",),
    buckets=Buckets(_tokens("x") | _SEQUENCES, (_TOKENS, _STATES)),
)
causal_conv1d_split = _built_in(
    conv.causal_conv1d_split,
    conv.describe_split,
    private=True,
    activations=("x",),
    buckets=Buckets(_tokens("x") | _SEQUENCES, (_TOKENS, _TOKENS, _TOKENS, _STATES)),
)
causal_conv1d_update = _built_in(
    conv.causal_conv1d_update,
    conv.describe_update,
    pool="state",
    activations=("x",),
    buckets=Buckets(
        {"x": _TOKENS, "state": _STATES, "state_indices": Kind.SLOTS}, (_TOKENS, _STATES), 1
    ),
)
fused_gdn_gating = _built_in(
    gating.fused_gdn_gating,
    gating.describe,
    buckets=Buckets(_tokens("q", "k", "b", "a"), (_TOKENS,) * 4),
)
gdn_gates = _built_in(
    gating.gdn_gates,
    gating.describe_gates,
    private=True,
    buckets=Buckets(_tokens("b", "a"), (_TOKENS,) * 2),
)
gated_rmsnorm = _built_in(
    gated_norm.gated_rmsnorm,
    gated_norm.describe,
    buckets=Buckets({"x": Kind.NORMALIZED, "z": _TOKENS}, (_TOKENS,), -1),
)
apply_padding_mask = _built_in(
    padding_mask.apply_padding_mask,
    padding_mask.describe,
    buckets=Buckets({"hidden_states": _TOKENS, "attention_mask": Kind.MASK}, (_TOKENS,)),
)
split_qkv_rmsnorm_rope = _built_in(
    rope.split_qkv_rmsnorm_rope,
    rope.describe,
    buckets=Buckets(
        {"qkv": Kind.NORMALIZED, "cos_sin_cache": Kind.TABLE, "positions": Kind.POSITIONS},
        (_TOKENS,) * 3,
        -1,
    ),
)
_RAGGED = _tokens("x", "keys") | {"lengths": Kind.LENGTHS}
parametric_attention = _built_in(
    ragged.parametric_attention, ragged.describe, buckets=Buckets(_RAGGED, (_TOKENS,))
)
parametric_attention_pool = _built_in(
    ragged.parametric_attention_pool, ragged.describe_pool, buckets=Buckets(_RAGGED, (_STATES,))
)
patch_embed = _built_in(
    patches.patch_embed,
    patches.describe,
    activations=("x",),
    buckets=Buckets(_tokens("x"), (_TOKENS,), 1),
)
round_tf32 = _built_in(
    patches.round_tf32,
    patches.describe_rounding,
    has_kernels=False,
    buckets=Buckets(_tokens("x"), (_TOKENS,), None),
)
cu_seqlens_from_segment_ids = _built_in(
    segments.cu_seqlens_from_segment_ids,
    segments.describe,
    has_kernels=False,
    differentiable=False,
    buckets=Buckets({"segment_ids": Kind.IDS}, (_STATES,), 1),
    invalid_integer=-1,
)
