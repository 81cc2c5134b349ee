"""Reads the padding and the documents off a 4-D mask, which says which keys each query sees."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge._transformers.flaws import Flaws
from torch_bridge._transformers.packing import previous_real

_QUERIES_AT_ONCE = 1024  # Flex attention's masks are for rows whose whole square would not fit.


class SquareMask(NamedTuple):
    """A tensor or flex attention's `BlockMask`, for a call's tokens after `past` earlier ones."""

    mask: Any
    batch: int
    length: int
    past: Any
    device: torch.device

    def real_and_starts(self) -> tuple[Tensor, Tensor]:
        """A real token sees itself. It starts a document if it does not see the one before it."""
        tokens = self._range(self.length)[None, :, None]
        real = self._sees(tokens, tokens)[..., 0]
        before = previous_real(real)
        return real, (before >= 0) & ~self._sees(tokens, before.clamp(min=0)[..., None])[..., 0]

    def flaws(self, numbers: Tensor, real: Tensor) -> Flaws:
        """Where the mask shows more than the real tokens of the same document."""
        tokens = self._range(self.length)
        across = hidden = real.new_zeros(self.batch)
        is_whole = torch.compiler.is_compiling()
        for queries in [tokens] if is_whole else tokens.split(_QUERIES_AT_ONCE):
            seen = self._sees(queries[None, :, None], tokens[None, None])
            is_other = numbers[:, queries, None] != numbers[:, None]
            across = across | (seen & real[:, queries, None] & is_other).flatten(1).any(1)
            hidden = hidden | ((seen & (queries[:, None] != tokens)).any(1) & ~real).any(1)
        return {
            "a 4-D attention_mask must let no token see another document": across,
            "a 4-D attention_mask must let a token see itself, or hide it from all": hidden,
        }

    def _sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """`[B, Q, K]`: whether any head does, for indices that broadcast to that shape."""
        mask, queries, keys = self.mask, queries[:, None], self.past + keys[:, None]
        rows, heads = self._range(self.batch), self._range(mask.shape[1])
        index = rows[:, None, None, None], heads[:, None, None], queries, keys
        if not isinstance(mask, Tensor):
            return torch.broadcast_tensors(mask.mask_mod(*index), *index)[0].any(1)
        entries = mask.to(self.device).expand(self.batch, -1, self.length, -1)[index]
        if entries.is_floating_point():  # It hides a key by adding a large negative number.
            return (entries > -1e3).any(1)
        if entries.dtype != torch.bool:
            raise TypeError(f"a 4-D attention_mask must be bool or floating, got {mask.dtype}")
        return entries.any(1)

    def _range(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)
