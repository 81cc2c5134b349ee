"""Where the sequences lie on one device's part of the rows."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from q7x2_jax._core.checks import Sizes, Spec, by_row, dtype_of
from q7x2_jax._core.declaration import DECLARATIONS
from q7x2_jax._core.refusals import refused_by_offsets
from q7x2_jax.parallel._peers import Peers

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Part:
    """A device's `length` tokens of each row. States are `[B, N, ...]`, as the primitives' are.

    Attributes:
        bounds: `[B, N + 1]` offsets, counted from the part's first token.
        refused: `[B]`: the rows whose offsets have no meaning. Their sequences are made empty.
        length: The tokens in the part.
        is_packed: Whether the caller gave offsets.
        reverse: Whether states travel to earlier tokens, as their gradients do.
    """

    bounds: Array
    refused: Array
    length: int = field(metadata=_STATIC)
    is_packed: bool = field(metadata=_STATIC)
    reverse: bool = field(default=False, metadata=_STATIC)

    @classmethod
    def of(cls, peers: Peers, batch: int, length: int, cu_seqlens: Any) -> "Part":
        total = peers.count * length
        (offsets,) = by_row(batch, cu_seqlens)
        if offsets is None:
            offsets = jnp.broadcast_to(jnp.array([0, total], jnp.int32), (batch, 2))
        refused = refused_by_offsets(offsets, total)
        bounds = where(refused, jnp.zeros_like(offsets), offsets) - peers.rank() * length
        return cls(bounds, refused, length, cu_seqlens is not None)

    def reversed(self) -> "Part":
        return replace(self, reverse=True)

    @property
    def offsets(self) -> Array | None:
        """What an op on the part takes. A sequence that lies elsewhere is empty."""
        offsets = where(~self.refused, self.bounds.clip(0, self.length), -1)
        return offsets if self.is_packed else None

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
        return (self.entering & self.leaving).any(axis=1)

    def tail_offsets(self, size: int) -> Array:
        """`[B, 2]` offsets of the leaving sequence's tokens among the part's last `size`."""
        lengths = jnp.diff(self.bounds.clip(0, self.length), axis=1)
        tokens = jnp.where(self.leaving, lengths, 0).max(axis=1, initial=0).clip(max=size)
        return jnp.stack([size - tokens, jnp.full_like(tokens, size)], axis=1)

    def own_start(self, given: Array | None) -> Array | None:
        """`[B, 1, ...]`: the leaving sequence's given state if it starts here, or else 0."""
        if given is None:
            return None
        return where(self.leaving & ~self.entering, given, 0).sum(axis=1, keepdims=True)

    def starts(self, given: Array | None, received: Array) -> Array:
        """The given states, with the `[B, 1, ...]` that was received for the entering sequence."""
        return where(self.entering, received, 0 if given is None else given.astype(received.dtype))

    def finals(self, peers: Peers, states: Array) -> Array:
        """Each sequence's state from the device on which it ends, on all of them."""
        ends = self.bounds[:, 1:]
        is_here = ((ends > 0) | (peers.rank() == 0)) & (ends <= self.length)
        return peers.sum(where(is_here, states, 0))

    def _crossing(self, cut: int) -> Array:
        return (self.bounds[:, :-1] < cut) & (cut < self.bounds[:, 1:])


def where(marks: Array, x: Array, otherwise: Any) -> Array:
    """`jnp.where` along the leading axes. Multiplying by the flags would let NaN through."""
    return jnp.where(jnp.expand_dims(marks, range(marks.ndim, x.ndim)), x, otherwise)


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
