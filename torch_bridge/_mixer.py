"""The steps of a Gated DeltaNet layer that `nn.GatedDeltaNet` and patched models share."""

from typing import Any

from torch import Tensor

from q7x2_jax._layer import FEW_TOKENS, unless_mosaic
from torch_bridge import _ops as ops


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
    implementation: str | None,
) -> Any:
    """The output and the final state or None, by the form of the rule that suits the length."""
    length = v.shape[1]
    # A server's decode step packs one token for each sequence.
    packed_step = state is not None and offsets is not None and length < offsets.shape[-1]
    rule = ops.chunk_gated_delta_rule
    if length <= FEW_TOKENS or packed_step:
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
