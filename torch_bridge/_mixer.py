"""The ops between a Gated DeltaNet layer's convolution and its norm.

`nn.GatedDeltaNet` and the patched layers of transformers share them, and differ in their caches.
"""

from typing import Any

import torch
from torch import Tensor

from q7x2_jax._core.layer import FEW_TOKENS, is_decode_step, unless_mosaic
from torch_bridge import _ops as ops


def rule_inputs(
    layer: Any, qkv: Any, b: Tensor, a: Tensor, implementation: Any, starts: Tensor | None = None
) -> tuple[Tensor, ...]:
    """q, k, v, g and beta, from `[B, T, channels]` each. The state is forgotten at `starts`."""
    beta, g = ops.gdn_gates(
        *(b, a, layer.A_log, layer.dt_bias),
        beta_scale=2.0 if getattr(layer, "allow_neg_eigval", False) else 1.0,
        implementation=unless_mosaic(implementation),
    )
    if starts is not None:
        g = g.masked_fill(starts[..., None], -torch.inf)
    sizes = layer.head_k_dim, layer.head_k_dim, layer.head_v_dim
    return *map(heads, qkv, sizes), g, beta


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    state: Tensor | None,
    keep_state: bool,
    offsets: Tensor | None = None,
    implementation: Any,
) -> Any:
    """The output and the final state or None, by the form of the rule that suits the length."""
    length = v.shape[1]
    rule: Any = ops.chunk_gated_delta_rule
    # Each launch costs torch host time, so a few tokens take the recurrent rule even with no state.
    if length <= FEW_TOKENS or (state is not None and is_decode_step(length, offsets)):
        rule, implementation = ops.recurrent_gated_delta_rule, unless_mosaic(implementation)
    return rule(
        q,
        k,
        v,
        g=g,
        beta=beta,
        initial_state=state,
        output_final_state=keep_state,
        cu_seqlens=offsets,
        normalize_qk=True,
        implementation=implementation,
    )


def heads(x: Tensor, size: int) -> Tensor:
    """`[B, T, H·size]` as `[B, T, H, size]`."""
    return x.view(x.shape[0], x.shape[1], x.shape[2] // size, size)
