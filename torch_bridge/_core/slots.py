"""Writes the slots of a pool that a call names, and no others, with no wait for a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

_BITS = {2: torch.int16, 4: torch.int32}


class NamedSlots(NamedTuple):
    """A slot for each sequence of a call.

    Attributes:
        indices: The slots, clamped to the pool.
        is_usable: Which of them lie in the pool, and are named only once.
    """

    indices: Tensor
    is_usable: Tensor

    @classmethod
    def named_by(cls, state_indices: Tensor, pool: Tensor) -> "NamedSlots":
        indices = state_indices.long()
        is_alone = (indices[:, None] == indices).sum(1) == 1
        is_usable = is_alone & (indices >= 0) & (indices < len(pool))
        return cls(indices.clamp(0, len(pool) - 1), is_usable)

    def write(self, pool: Tensor, before: Tensor, after: Tensor) -> None:
        """Changes the usable slots from `before` to `after`. Other threads may use the rest."""
        if pool.is_cpu:
            pool[self.indices[self.is_usable]] = after[self.is_usable]
            return
        # To leave rows out, the host would have to count them. They add 0 to the bits instead,
        # atomically, which undoes nobody's write.
        bits = _BITS[pool.element_size()]
        change = after.view(bits) - before.view(bits)
        change *= self.is_usable.view(-1, *[1] * (pool.ndim - 1))
        pool.view(bits).index_add_(0, self.indices, change)
