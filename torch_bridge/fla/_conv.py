"""The two passes of FLA's convolution, which its own autograd function calls.

FLA keeps a state as `[N, C, W]`, whose oldest column no output reads. It has no activation by
default.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_bridge import _ops as ops
from torch_bridge._core.register import PRIVATE_OPS
from torch_bridge.fla._arguments import refuse

_HINTS = "cu_seqlens_cpu", "chunk_indices", "chunk_size", "BT", "layout_fallback"


def causal_conv1d_fwd(
    x: Tensor, weight: Tensor, bias: Tensor | None, output_final_state: Any = False, **rest: Any
) -> tuple[Tensor, None]:
    refuse(output_final_state=bool(output_final_state))
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        return ops.causal_conv1d(x, weight, bias, **_options(**rest))[0], None


def causal_conv1d_bwd(
    x: Tensor, dy: Tensor, dht: Any, weight: Tensor, bias: Tensor | None = None, **rest: Any
) -> tuple[Tensor | None, ...]:
    """The gradients of x, the weight, the bias, the residual and the initial state."""
    refuse(output_final_state=dht)
    definition, _ = PRIVATE_OPS["q7x2::_causal_conv1d_backward"]
    if x.is_meta:  # The backward op leaves the checks to the forward one.
        ops.causal_conv1d(x, weight, bias, **_options(**rest))
    tensors, options = definition.signature.split((x, weight, bias), _options(**rest))
    wanted = [each is not None and each.is_floating_point() for each in tensors]
    found = iter(torch.ops.q7x2._causal_conv1d_backward([dy], wanted, *tensors, *options))
    dx, d_weight, d_bias, d_state = (next(found) if want else None for want in wanted[:4])
    d_state = None if d_state is None else functional.pad(d_state.mT, (1, 0))
    return dx, d_weight, d_bias, None, d_state


def _options(
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    **rest: Any,
) -> dict[str, Any]:
    refuse(residual=residual, **{name: x for name, x in rest.items() if name not in _HINTS})
    return {
        "initial_state": None if initial_state is None else initial_state[..., 1:].mT,
        "activation": "silu" if activation == "swish" else activation,
        "cu_seqlens": cu_seqlens,
    }
