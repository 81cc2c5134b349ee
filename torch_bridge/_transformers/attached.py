"""Submodules whose weights the kernels read, unless an adapter or a hook needs them called."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_bridge import _ops as ops
from torch_bridge._core.torch_internals import has_own_hooks
from torch_bridge._transformers.layout import TokenLayout

_MAKERS = "torch.nn.modules.conv", "transformers.models."  # Where the stock `forward`s are.


def is_plain(module: nn.Module) -> bool:
    """Whether calling the module would run only torch's or transformers' own `forward`."""
    # The layer itself runs the hook with which accelerate fetches offloaded weights.
    is_offloadable = type(module.__dict__.get("_hf_hook")).__name__ == "AlignDevicesHook"
    own: Any = module.__dict__.get("_old_forward" if is_offloadable else "forward")
    forward: Any = type(module).forward
    return (
        (own is None or getattr(own, "__func__", None) is forward)
        and forward.__module__.startswith(_MAKERS)
        and not hasattr(forward, "__wrapped__")
        and not has_own_hooks(module)
    )


def convolve(
    conv: nn.Module, taps: int, x: Tensor, past: Tensor | None, offsets: Tensor | None
) -> Tensor:
    """`causal_conv1d` by a call of a module that acts like `Conv1d(padding=taps - 1)`.

    The sequences are spread out, each behind `taps - 1` zeros. A row's `past` has that many tokens
    in their place for its first sequence, or for each of its sequences.
    """
    (batch, length, channels), gap = x.shape, taps - 1
    if length == 0:
        return x
    if offsets is None:
        offsets = torch.arange(2, device=x.device).repeat(batch, 1) * length
    tokens = torch.arange(length, device=x.device).repeat(batch, 1)
    places = tokens + gap * torch.searchsorted(offsets.long().contiguous(), tokens, right=True)
    places = places[..., None].expand_as(x)
    spread = x.new_zeros(batch, length + gap * offsets.shape[1], channels).scatter(1, places, x)
    if past is not None:
        index = torch.arange(past.shape[1], device=x.device)
        before = offsets[:, index // gap].clamp(0, length) + index
        spread = spread.scatter(1, before[..., None].expand_as(past), past.to(x.dtype))
    return functional.silu(conv(spread.mT).mT.gather(1, places)).to(x.dtype)


def windows(taps: int, x: Tensor, layout: TokenLayout) -> Tensor:
    """The `past` of a tree's sequences: their parents' final states."""
    parents: Any = layout.parents
    tree: dict[str, Any] = {"cu_seqlens": layout.offsets, "parents": parents}
    weight = x.new_zeros(x.shape[2], taps)
    finals: Any = ops.causal_conv1d(x, weight, output_final_state=True, **tree)[1]
    past = functional.pad(finals, (0, 0, 0, 0, 0, 1))[parents.clamp(-1, len(finals))]
    return past.flatten(1, 2)
