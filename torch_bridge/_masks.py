"""The padding of a layer's call, from a mask, offsets or segment ids, with no wait for a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from q7x2_jax._core.checks import check_mask, check_mask_shape
from q7x2_jax._core.padding import compact, within_offsets
from q7x2_jax._core.refusals import refused_by_mask, refused_by_offsets


class Padding(NamedTuple):
    """Which of a call's tokens are padding. With every field None, none is.

    Attributes:
        real: `[B, T, 1]`: the tokens that are not padding, in the caller's order.
        offsets: What the ops take for the tokens that `remove` returns.
        places: `[B, T, 1]`: where `remove` puts each token, if any moves.
        refused: `[B, 1, 1]`: the rows that become NaN, as their mask has no meaning.
    """

    real: Tensor | None = None
    offsets: Tensor | None = None
    places: Tensor | None = None
    refused: Tensor | None = None

    @classmethod
    def of_mask(cls, attention_mask: Tensor, x: Tensor) -> "Padding":
        """For tokens `x: [B, T, ...]`, to which the mask's last T columns belong."""
        check_beside("attention_mask", attention_mask, x)
        (batch, length), shape = x.shape[:2], attention_mask.shape
        check_mask_shape(shape, batch, length)
        mask, refused = attention_mask.detach().flatten(1), None
        real = mask[:, shape[-1] - length :].bool()
        if mask.dtype != torch.bool:
            if can_read(mask):
                check_mask((mask.float() if mask.is_floating_point() else mask).numpy(), batch, 0)
            else:
                refused = refused_by_mask(mask)[:, None]
                real, refused = real | refused, refused[..., None]
        if length > 1:
            places, start = compact(torch, real, torch.arange(length, device=x.device))
            places = places[..., None]
        else:
            places, start = None, (~real).sum(1, keepdim=True, dtype=torch.int32)
        return cls(real[..., None], functional.pad(start, (0, 1), value=length), places, refused)

    @classmethod
    def of_offsets(cls, cu_seqlens: Tensor, x: Tensor) -> "Padding":
        """For tokens `x: [B, T, ...]`, of which those outside the offsets are padding."""
        check_offsets(cu_seqlens, x)
        length, offsets = x.shape[1], cu_seqlens.view(x.shape[0], cu_seqlens.shape[-1])
        positions = torch.arange(length, device=x.device)
        return cls(within_offsets(offsets, positions, length)[..., None], cu_seqlens)

    @classmethod
    def of_segments(cls, segment_ids: Tensor, x: Tensor) -> "Padding":
        """For tokens `x: [B, T, ...]`. Padding between sequences becomes a sequence of zeros."""
        check_beside("segment_ids", segment_ids, x)
        dtype, (batch, length) = segment_ids.dtype, x.shape[:2]
        if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
            raise TypeError(f"segment_ids must have an integer dtype, got {dtype}")
        if segment_ids.shape != (batch, length):
            raise ValueError(
                f"segment_ids must have shape [B={batch}, T={length}], "
                f"got {list(segment_ids.shape)}"
            )
        padded = functional.pad(segment_ids, (1, 1))
        is_bound = padded[:, 1:] != padded[:, :-1]
        positions = torch.arange(length + 1, dtype=torch.int32, device=x.device)
        end = torch.where(is_bound, positions, 0).amax(1, keepdim=True)
        return cls(segment_ids[..., None] != 0, torch.where(is_bound, positions, end).sort().values)

    def without_rows(self, state_indices: Tensor, x: Tensor) -> "Padding":
        """Also counts the tokens of a pool's padding rows, which have a negative slot."""
        if state_indices.ndim == 2:
            return self
        (batch, length), offsets = x.shape[:2], self.offsets
        is_kept = (state_indices >= 0).view(batch, -1)
        if offsets is not None and is_kept.shape[1] > 1:
            offsets = offsets.view(batch, -1).contiguous()
            positions = torch.arange(length, device=x.device).repeat(batch, 1)
            numbers = torch.searchsorted(offsets, positions, right=True)
            is_kept = functional.pad(is_kept, (1, 1)).gather(1, numbers)
        if offsets is not None:
            is_kept = is_kept | refused_by_offsets(offsets.view(batch, -1), length)[:, None]
        real = is_kept[..., None]
        return self._replace(real=real if self.real is None else self.real & real)

    def refuse(self, rows: Tensor) -> "Padding":
        """The same, with `[B]` more rows refused."""
        rows = rows[:, None, None]
        return self._replace(refused=rows if self.refused is None else rows | self.refused)

    def remove(self, x: Tensor) -> Tensor:
        """`[B, T, D]` tokens for the ops, with 0 for padding: a NaN would reach the gradients."""
        x = self.clear(x)
        if self.refused is not None:
            x = x.masked_fill(self.refused, torch.nan)
        return self.move(x)

    def move(self, x: Tensor) -> Tensor:
        """`[B, T, D]` values with those of the real tokens at the end."""
        if self.places is None:
            return x
        return torch.empty_like(x).scatter_(1, self.places.expand_as(x), x)

    def restore(self, y: Tensor) -> Tensor:
        """Results in the caller's order. Padding gets 0, and its cotangents go nowhere."""
        if self.places is not None:
            y = y.gather(1, self.places.expand_as(y))
        return self.clear(y)

    def clear(self, x: Tensor) -> Tensor:
        """`[B, T, ...]` values in the caller's order, with 0 for padding."""
        if self.real is None:
            return x
        return torch.where(self.real[(..., *[None] * (x.ndim - 3))], x, 0)


def check_offsets(cu_seqlens: Tensor, x: Tensor) -> None:
    check_beside("cu_seqlens", cu_seqlens, x)
    batch, shape = x.shape[0], cu_seqlens.shape
    if not ((len(shape) == 1 and batch == 1) or shape[:-1] == (batch,)) or shape[-1] == 0:
        raise ValueError(
            f"cu_seqlens must have shape [B={batch}, N+1], or [N+1] if B is 1, got {list(shape)}"
        )


def can_read(tensor: Tensor) -> bool:
    """Whether the host has a tensor's values at hand, and so can raise an error about them."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.is_cpu


def check_beside(name: str, tensor: Tensor, x: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.device != x.device:
        raise ValueError(f"{name} must be on the tokens' device, {x.device}, got {tensor.device}")
