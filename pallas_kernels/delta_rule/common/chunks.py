"""What the kernels of the delta rule hand to each other, and where a chunk finds it."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.sequences import Sequence
from pallas_kernels.common.tiles import Product, Span, ceil_div, div, iota, load, pick
from pallas_kernels.delta_rule.common.settings import Settings
from pallas_kernels.runtime.launch import Index, Output, Ref


class Factor(enum.IntEnum):
    """The rows of `Prepared.factors`, each with one number for a token."""

    LOG_DECAY = 0  # c
    BETA = 1
    QUERY_SCALE = 2  # scale, over the query's norm
    KEY_SCALE = 3  # 1, over the key's norm
    QUERY_READ = 4  # exp(c) · QUERY_SCALE
    KEY_READ = 5  # exp(c) · KEY_SCALE
    KEY_WRITE = 6  # exp(c_last − c) · β · KEY_SCALE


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
    def slot(self) -> Index:
        """A unique index below `tokens // chunk + sequences`, found without a prefix sum."""
        return div(self.position, self.settings.chunk) + self.sequence.number

    def keys(self, ref: Ref, key_head: Index) -> Array:
        """Loads the chunk's tile of q or k."""
        return load(ref, self.tokens, key_head, self.settings.keys)

    def factor(self, factors: Ref, head: Index, factor: Factor) -> Array:
        return load(factors, self.slot, head, int(factor), self.whole)


class Prepared(NamedTuple):
    """The part of the rule that does not depend on the state."""

    inverse: Ref  # T: [tokens, Hv, chunk]
    is_crowded: Ref | None  # See `settings.CROWDED`. float32 has no need of it: [slots, Hv]
    scores: Ref  # P: [tokens, Hv, chunk]
    factors: Ref  # [slots, Hv, len(Factor), chunk]
    decay: Ref  # exp(c_last): [slots, Hv]
    retention: Ref  # A bound on the log of the share of a state that outlasts a chunk: [slots, Hv]

    @classmethod
    def outputs(cls, settings: Settings, tokens: int, sequences: int) -> "Prepared":
        heads, chunk = settings.value_heads, settings.chunk
        slots = tokens // chunk + sequences
        matrix = Output((tokens, heads, chunk), settings.product.dtype)
        scalar = Output((slots, heads), jnp.float32)
        factors = Output((slots, heads, len(Factor), chunk), jnp.float32)
        is_crowded = scalar if settings.product is Product.BF16 else None
        return cls(matrix, is_crowded, matrix, factors, scalar, scalar)


class States(NamedTuple):
    """The state at the start of each chunk's step, transposed: `[slots, Hv, V, K]`.

    Boundaries inside sequences are at least a chunk apart, so `position // chunk` numbers them.
    The state that a scan starts from has a slot, from `inner` on, only if the caller gave one.
    """

    ref: Ref
    inner: Index | None  # None if every sequence starts from 0.

    @classmethod
    def outputs(cls, settings: Settings, tokens: int, given: Array | None) -> "States":
        inner = ceil_div(tokens, settings.chunk)
        slots = inner + (0 if given is None else given.shape[0])
        shape = (slots, settings.value_heads, settings.value_size, settings.key_size)
        return cls(Output(shape, settings.product.dtype), None if given is None else inner)

    def place(self, chunk: Chunk, *, reverse: bool) -> tuple[Index, Array | None]:
        """Returns the chunk's index in the buffer, and a flag that is false if it has none.

        The flag is None if every chunk has an index.
        """
        size, sequence = chunk.settings.chunk, chunk.sequence
        boundary = chunk.position + size if reverse else chunk.position
        inside = boundary < sequence.end if reverse else boundary > sequence.start
        if self.inner is None:
            return pick(inside, div(boundary, size), 0), inside
        return pick(inside, div(boundary, size), self.inner + sequence.number), None


class ScanResults(NamedTuple):
    """A launch argument: dO, and what the two scans of a backward pass have written."""

    d_out: Ref
    errors: Ref
    d_values: Ref
    states: States
    d_states: States


def decay_matrix(c: Array) -> Array:
    """Returns G. It masks before the exponential, which would overflow above the diagonal."""
    shape = (c.shape[0], c.shape[0])
    return jnp.exp(jnp.where(iota(shape, 0) >= iota(shape, 1), c[:, None] - c[None, :], -jnp.inf))
