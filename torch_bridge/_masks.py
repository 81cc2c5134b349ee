"""Padding masks and offsets, each from the other, with no wait for a GPU."""

import torch
from torch import Tensor

from q7x2_jax._layer import refuse_holes
from q7x2_jax._ops.padding_mask import check_mask_shape


def own_columns(attention_mask: Tensor, x: Tensor) -> Tensor:
    """The `[B, T]` part of a mask that belongs to x.

    A mask grows with every decode step, and the ops prepare their launches for each new shape.
    """
    _check_beside("attention_mask", attention_mask, x)
    (batch, length), shape = x.shape[:2], attention_mask.shape
    check_mask_shape(shape, batch, length)
    return attention_mask.flatten(1)[:, shape[-1] - length :]


def offsets_of_mask(mask: Tensor) -> Tensor:
    """`[B, 2]` offsets around the real tokens of a `[B, T]` mask."""
    batch, length = mask.shape
    if length == 0:
        return mask.new_zeros((batch, 2), dtype=torch.int32)
    real = mask.to(torch.int32)
    ends = real * torch.arange(1, length + 1, dtype=torch.int32, device=mask.device)
    start, end = real.argmax(1).int(), ends.amax(1)  # Both are 0 in a row with no real token.
    if not torch.compiler.is_compiling() and type(real) is Tensor and real.is_cpu:
        refuse_holes(real.numpy() != 0)
    return torch.stack([start, end], dim=1)


def mask_of_offsets(cu_seqlens: Tensor, x: Tensor) -> Tensor:
    """The `[B, T]` mask of x's tokens that lie in a sequence."""
    _check_beside("cu_seqlens", cu_seqlens, x)
    (batch, length), shape = x.shape[:2], cu_seqlens.shape
    if not ((len(shape) == 1 and batch == 1) or shape[:-1] == (batch,)) or shape[-1] == 0:
        raise ValueError(
            f"cu_seqlens must have shape [B={batch}, N+1], or [N+1] if B is 1, got {list(shape)}"
        )
    offsets = cu_seqlens.view(batch, shape[-1])
    positions = torch.arange(length, device=x.device)
    return (offsets[:, :1] <= positions) & (positions < offsets[:, -1:])


def _check_beside(name: str, tensor: Tensor, x: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.device != x.device:
        raise ValueError(f"{name} must be on the tokens' device, {x.device}, got {tensor.device}")
