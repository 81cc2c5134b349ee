"""Stores E in the buffers of dq and dk until the gradient kernel reads it, to save memory.

The program that overwrites a tile of dq or dk has already read the E in it. E is stored as
bfloat16, whatever the buffers' dtype.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jax import Array, lax

from pallas_kernels.common.tiles import div
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.runtime.launch import Index, Output, Ref

Visit = Callable[[Ref, Index], None]
"""Takes the `[tokens, heads, V]` array that holds a value head, and the head's place in it."""


class Errors(NamedTuple):
    """A launch argument: the buffers for each key head's first, second and other value heads.

    Where K and V differ, all heads are among the others.
    """

    first: Ref | None
    second: Ref | None = None
    others: Ref | None = None

    @classmethod
    def outputs(cls, settings: Settings, k: Array) -> "Errors":
        (tokens, key_heads, size), others = k.shape, settings.group - 2
        if size != settings.value_size:
            shape = tokens, settings.value_heads, settings.value_size
            return cls(first=None, others=Output(shape, k.dtype))
        return cls(
            Output.like(k),
            Output.like(k) if others >= 0 else None,
            Output((tokens, key_heads * others, size), k.dtype) if others > 0 else None,
        )


def visit_head(array: Ref | Errors, group: int, head: Index, visit: Visit) -> None:
    """`group` value heads share a head of the first two buffers."""
    if not isinstance(array, Errors):
        visit(array, head)
    elif array.first is None:
        visit(array.others, head)
    else:
        key_head = div(head, group)
        member = head - key_head * group
        heads = key_head, key_head, head - 2 * key_head - 2
        branches = [partial(visit, ref, own) for ref, own in zip(array, heads, strict=True)]
        lax.switch(member, branches[:group])
