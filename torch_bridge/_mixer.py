"""The steps of a Gated DeltaNet layer that `nn.GatedDeltaNet` and patched models share."""

from typing import Any

from torch import Tensor

from q7x2_jax._core.layer import FEW_TOKENS, is_decode_step, unless_mosaic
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
    rule = ops.chunk_gated_delta_rule
    # Each launch costs torch host time. So unlike in Flax, a few tokens need no state to count.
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
