"""A chunk of a sequence, and its place in the arrays that pass between kernels."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.common.sequences import Sequence
from pallas_kernels.common.tiles import Span, ceil_div, div, load, pick
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.runtime.launch import Index, Output, Ref


class Chunk(NamedTuple):
    """The chunk of a sequence that starts at `position`."""

    settings: Settings
    sequence: Sequence
    position: Index

    @property
    def tokens(self) -> Span:
        return self.sequence.tokens(self.position, self.settings.chunk)

    @property
    def length(self) -> Index:
        """Its tokens. A sequence's last chunk may have fewer than the others."""
        return jnp.minimum(self.sequence.end - self.position, self.settings.chunk)

    @property
    def whole(self) -> Span:
        """An unmasked span over the chunk, for buffers that pad short chunks to full size."""
        return Span(0, self.settings.chunk)

    @property
    def entry(self) -> Index:
        """A unique index below `tokens // chunk + sequences`, found without a prefix sum."""
        return div(self.position, self.settings.chunk) + self.sequence.number

    def keys(self, ref: Ref, key_head: Index) -> Array:
        """Loads the chunk's tile of q or k."""
        return load(ref, self.tokens, key_head, self.settings.keys)


class States(NamedTuple):
    """A scan's transposed states, one every `Settings.stride` tokens: `[entries, Hv, V, K]`.

    Boundaries inside sequences are at least a stride apart, so `position // stride` numbers them.
    The state that a scan starts from has an entry, from `inner` on, only if the caller gave one.
    """

    ref: Ref
    inner: Index | None  # None if every sequence starts from 0.

    @classmethod
    def outputs(
        cls, settings: Settings, tokens: int, given: Array | None, dtype: DTypeLike
    ) -> "States":
        inner = ceil_div(tokens, settings.stride)
        entries = inner + (0 if given is None else given.shape[0])
        shape = (entries, settings.value_heads, settings.value_size, settings.key_size)
        return cls(Output(shape, dtype), None if given is None else inner)

    def place(self, chunk: Chunk, *, reverse: bool) -> tuple[Index, Array | None]:
        """The entry of the stride that `chunk` starts, and a flag that is false if it has none.

        The flag is None if every stride has an entry.
        """
        size, sequence = chunk.settings.stride, chunk.sequence
        boundary = chunk.position + size if reverse else chunk.position
        inside = boundary < sequence.end if reverse else boundary > sequence.start
        if self.inner is None:
            return pick(inside, div(boundary, size), 0), inside
        return pick(inside, div(boundary, size), self.inner + sequence.number), None
