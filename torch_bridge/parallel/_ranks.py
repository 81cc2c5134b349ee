"""The ranks that share a row, and the differentiable collectives between them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from q7x2_jax._core.part import Part


@dataclass(frozen=True)
class Ranks:
    """A process group as the `Peers` of a `Part`."""

    group: Any
    count: int
    xp = torch

    @classmethod
    def of(cls, group: Any) -> "Ranks":
        if not (distributed.is_available() and isinstance(group, distributed.ProcessGroup)):
            raise TypeError(
                "group must be a process group that this rank is in, such as "
                f"torch.distributed.group.WORLD, got {group!r}"
            )
        return cls(group, group.size())

    def part(self, tokens: Tensor, cu_seqlens: Tensor | None) -> Part:
        """That of this rank's `[B, T, ...]` tokens."""
        (batch, length), offsets = tokens.shape[:2], cu_seqlens
        if offsets is None:
            offsets = torch.arange(2, device=tokens.device).repeat(batch, 1) * self.count * length
        offsets = offsets.int().view(batch, offsets.shape[-1])
        return Part.of(self, length, offsets, cu_seqlens is not None)

    def rank(self) -> int:
        return self.group.rank()

    def shift(self, arrays: Any, distance: int) -> Any:
        """Several float32 or bool tensors travel as one message."""
        if isinstance(arrays, Tensor):
            return _Shift.apply(self, arrays, distance)
        message = self.shift(torch.cat([x.flatten().float() for x in arrays]), distance)
        pieces = zip(message.split([x.numel() for x in arrays]), arrays, strict=True)
        return tuple(piece.view(x.shape).to(x.dtype) for piece, x in pieces)

    def sum(self, x: Tensor) -> Tensor:
        return _Sum.apply(self, x)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """In float64, which neither autocast nor torch's TF32 settings make coarser."""
        return (a.double() @ b.double()).float()

    def staged(self, x: Tensor) -> Tensor:
        """A dense copy where the group can send it. Not all of gloo's collectives take a GPU's."""
        device = "cpu" if distributed.get_backend(self.group) == "gloo" else x.device
        return x.to(device, memory_format=torch.contiguous_format, copy=True)


class _Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: Ranks, x: Tensor, distance: int) -> Tensor:
        ctx.ranks, ctx.distance = ranks, distance

        def sizes(other: int) -> list[int]:
            return [x.numel() * (i == other % ranks.count) for i in range(ranks.count)]

        sent, rank = ranks.staged(x), ranks.rank()
        received = torch.empty_like(sent)
        routes = sizes(rank - distance), sizes(rank + distance)
        distributed.all_to_all_single(received.view(-1), sent.view(-1), *routes, ranks.group)
        return received.to(x.device)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.ranks.shift(cotangent, -ctx.distance), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: Ranks, x: Tensor) -> Tensor:
        ctx.ranks, total = ranks, ranks.staged(x)
        distributed.all_reduce(total, group=ranks.group)
        return total.to(x.device)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        return None, ctx.ranks.sum(cotangent)
