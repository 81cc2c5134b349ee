"""The causal convolution, cut along time: a rank hands its last W−1 tokens to the next."""

from typing import Any, Literal

import torch
from torch import Tensor

from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.part import Part
from q7x2_jax._core.relay import conv_starts
from torch_bridge import _ops as ops
from torch_bridge._core.dtypes import autocast
from torch_bridge.parallel._agreement import Agreement, check_call


@torch.compiler.disable
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: "torch.distributed.ProcessGroup",
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    activation: Literal["silu"] | None = "silu",
    implementation: Implementation | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`torch_bridge.causal_conv1d` on rows whose tokens are spread over the ranks of `group`.

    x and the output are this rank's T tokens, which may be fewer than W−1. The rest is as for
    `torch_bridge.parallel.chunk_gated_delta_rule`.
    """
    call: dict[str, Any] = {"x": autocast(x), "weight": weight, "bias": bias}
    call |= {"initial_state": initial_state, "output_final_state": output_final_state}
    call |= {"cu_seqlens": cu_seqlens, "activation": activation, "implementation": implementation}
    with Agreement(group, x) as agreement:
        check_call("causal_conv1d", agreement.ranks, call)
        agreement.compare(call)
    return convolve(agreement.ranks.part(x, call.pop("cu_seqlens")), ops.causal_conv1d, **call)


@torch.compiler.disable
def convolve(
    part: Part,
    op: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Any:
    """Runs `op`, one of the convolutions, on checked arguments. The offsets are the part's."""
    memory, rows = weight.shape[1] - 1, (x.shape[0], part.bounds.shape[1] - 1)
    given = initial_state
    if part.peers.count > 1 and x.numel() and rows[1]:
        x, edge = _WithEdge.apply(x, min(part.length, memory))

        def advance(state: Tensor | None, offsets: Tensor) -> Tensor:
            own: dict[str, Any] = {"cu_seqlens": offsets, "output_final_state": True}
            own["initial_state"] = None if state is None else state[:, 0]
            return op(edge, weight.detach(), **options | own)[-1][:, None].float()

        given = None if given is None else given.float().unflatten(0, rows)
        given = conv_starts(part, given, memory, advance).flatten(0, 1)
    own = {"initial_state": given, "output_final_state": output_final_state}
    *outputs, state = op(x, weight, bias, **options | own | {"cu_seqlens": part.offsets})
    return *outputs, None if state is None else part.finals(state.unflatten(0, rows)).flatten(0, 1)


class _WithEdge(torch.autograd.Function):
    """Returns x and its last tokens, with a gradient that avoids a slice's pass over all of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int) -> tuple[Tensor, Tensor]:
        return x.view_as(x), x[:, -size:].clone()

    @staticmethod
    def backward(ctx: Any, dx: Tensor, d_edge: Tensor) -> tuple[Tensor, None]:
        dx[:, -d_edge.shape[1] :] += d_edge  # It comes fresh from the convolution.
        return dx, None
