"""Stores E in the buffers of dq and dk until the gradient kernel reads it, to save memory.

The program that overwrites a tile of dq or dk has already read the E in it. E is stored as
bfloat16, whatever the buffers' dtype.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jax import Array, lax

from pallas_kernels.delta_rule.common.settings import Settings
from pallas_kernels.runtime.launch import Index, Output, Ref

Visit = Callable[[Ref, Index], None]
Destination = Callable[[Visit], None]
"""Calls `visit(ref, head)` with the `[tokens, heads, V]` array that holds a value head."""


class Errors(NamedTuple):
    """A launch argument: the buffers for each key head's first, second and other value heads.

    Where K and V differ, all heads are among the others.
    """

    first: Ref | None
    second: Ref | None
    others: Ref | None

    @classmethod
    def outputs(cls, settings: Settings, k: Array) -> "Errors":
        (tokens, key_heads, size), others = k.shape, settings.group - 2
        if size != settings.value_size:
            return cls(
                None, None, Output((tokens, settings.value_heads, settings.value_size), k.dtype)
            )
        return cls(
            Output.like(k),
            Output.like(k) if others >= 0 else None,
            Output((tokens, key_heads * others, size), k.dtype) if others > 0 else None,
        )

    def visit(self, settings: Settings, head: Index, visit: Visit) -> None:
        if self.first is None:
            visit(self.others, head)
            return
        key_head = settings.key_head(head)
        member = head - key_head * settings.group
        heads = key_head, key_head, head - 2 * key_head - 2
        branches = [partial(visit, *x) for x in zip(self, heads, strict=True)]
        lax.switch(member, branches[: settings.group])
