"""Where the sequences lie on one device's part of rows that are cut along time.

It takes JAX arrays and torch tensors alike.
"""

from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, Protocol

import jax

from q7x2_jax._core.checks import Sizes, Spec, dtype_of
from q7x2_jax._core.declaration import DECLARATIONS
from q7x2_jax._core.refusals import refused_by_offsets

Array = Any
_STATIC = {"static": True}


class Peers(Protocol):
    """`count` devices that hold equal parts of each row, in order. `xp` is `jax.numpy` or torch."""

    @property
    def count(self) -> int: ...

    @property
    def xp(self) -> ModuleType: ...

    def rank(self) -> Any: ...

    def shift(self, arrays: Any, distance: int) -> Any:
        """The arrays of the device `distance` ranks before this one, around a ring."""

    def sum(self, x: Array) -> Array: ...

    def product(self, a: Array, b: Array) -> Array:
        """A matmul in full float32 precision."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Part:
    """A device's `length` tokens of each row. States are `[B, N, ...]`, as the primitives' are.

    Attributes:
        bounds: `[B, N + 1]` offsets, counted from the part's first token.
        refused: `[B]`: the rows whose offsets have no meaning. Their sequences are made empty.
        peers: The devices.
        length: The tokens in the part.
        is_packed: Whether the caller gave offsets.
        reverse: Whether states travel to earlier tokens, as their gradients do.
        unmasked: `[B, 2]` offsets of the part's real tokens, if a mask's padding comes before them.
    """

    bounds: Array
    refused: Array
    peers: Peers = field(metadata=_STATIC)
    length: int = field(metadata=_STATIC)
    is_packed: bool = field(metadata=_STATIC)
    reverse: bool = field(default=False, metadata=_STATIC)
    unmasked: Array | None = None

    @classmethod
    def of(cls, peers: Peers, length: int, offsets: Array, is_packed: bool) -> "Part":
        """From the `[B, N + 1]` offsets of whole rows."""
        refused, xp = refused_by_offsets(offsets, peers.count * length), peers.xp
        bounds = xp.where(refused[:, None], xp.zeros_like(offsets), offsets) - peers.rank() * length
        return cls(bounds, refused, peers, length, is_packed)

    def reversed(self) -> "Part":
        return replace(self, reverse=True)

    @property
    def offsets(self) -> Array | None:
        """What an op on the part takes. A sequence that lies elsewhere is empty."""
        if not self.is_packed:
            return self.unmasked
        return self.where(~self.refused, self.bounds.clip(0, self.length), -1)

    @property
    def entering(self) -> Array:
        """`[B, N]`: marks the sequence, if any, whose state comes from another device."""
        return self._crossing(self.length if self.reverse else 0)

    @property
    def leaving(self) -> Array:
        """`[B, N]`: marks the sequence, if any, whose state goes on to another device."""
        return self._crossing(0 if self.reverse else self.length)

    @property
    def passes(self) -> Array:
        """`[B]`: whether one sequence both enters and leaves."""
        return (self.entering & self.leaving).any(1)

    def tail_offsets(self, size: int) -> Array:
        """`[B, 2]` offsets of the leaving sequence's tokens among the part's last `size`."""
        own = self.bounds.clip(0, self.length) if self.unmasked is None else self.unmasked
        lengths, xp = self.where(self.leaving, own[:, 1:] - own[:, :-1], 0), self.peers.xp
        tokens = lengths.sum(1, dtype=own.dtype).clip(max=size)
        return xp.stack([size - tokens, xp.full_like(tokens, size)], 1)

    def own_start(self, given: Array | None) -> Array | None:
        """`[B, 1, ...]`: the leaving sequence's given state if it starts here, or else 0."""
        if given is None:
            return None
        return self.where(self.leaving & ~self.entering, given, 0).sum(1)[:, None]

    def starts(self, given: Array | None, received: Array) -> Array:
        """The given states, with the `[B, 1, ...]` that was received for the entering sequence."""
        return self.where(self.entering, received, 0 if given is None else given)

    def finals(self, states: Array) -> Array:
        """Each sequence's state from the device on which it ends, on all of them."""
        ends = self.bounds[:, 1:]
        is_here = ((ends > 0) | (self.peers.rank() == 0)) & (ends <= self.length)
        return self.peers.sum(self.where(is_here, states, 0))

    def where(self, marks: Array, x: Array, otherwise: Any) -> Array:
        """`where` along the leading axes. Multiplying by the flags would let NaN through."""
        return self.peers.xp.where(marks[(..., *[None] * (x.ndim - marks.ndim))], x, otherwise)

    def _crossing(self, cut: int) -> Array:
        return (self.bounds[:, :-1] < cut) & (cut < self.bounds[:, 1:])


def describe_part(name: str, peers: Peers, *arrays: Any, cu_seqlens: Any, **arguments: Any) -> Any:
    """An op's `describe`, with the offsets checked against the length of whole rows."""
    unread = None
    if cu_seqlens is not None:
        dtype = dtype_of("cu_seqlens", cu_seqlens)
        unread = Spec(cu_seqlens.shape, dtype)
    results = DECLARATIONS[name].describe(*arrays, cu_seqlens=unread, **arguments)
    batch, length = arrays[0].shape[:2]
    Sizes(B=batch, T=peers.count * length).packing(cu_seqlens)
    return results
