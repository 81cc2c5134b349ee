"""What the first kernel hands to the scans and to the gradient kernel."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.tiles import iota, load
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.settings import Settings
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

    def load(self, factors: Ref, chunk: Chunk, head: Index) -> Array:
        return load(factors, chunk.entry, head, int(self), chunk.whole)


class Prepared(NamedTuple):
    """The part of the rule that does not depend on the state."""

    inverse: Ref  # T: [tokens, Hv, chunk]
    ill_conditioned: Ref | None  # [entries, Hv]. float32 has no need of it.
    remainder: Ref | None  # T's, if every chunk is compensated.
    scores: Ref  # P: [tokens, Hv, chunk]
    factors: Ref  # [entries, Hv, len(Factor), chunk]
    decay: Ref  # exp(c_last): [entries, Hv]
    retention: Ref  # An upper bound on the log of a chunk's gain on the state: [entries, Hv]

    @classmethod
    def outputs(cls, settings: Settings, tokens: int, sequences: int) -> "Prepared":
        heads, chunk = settings.value_heads, settings.chunk
        entries = tokens // chunk + sequences
        matrix = Output((tokens, heads, chunk), settings.matmul.dtype)
        scalar = Output((entries, heads), jnp.float32)
        factors = Output((entries, heads, len(Factor), chunk), jnp.float32)
        flags = scalar if settings.matmul is Matmul.BF16 and not settings.invariant else None
        remainder = matrix if settings.compensates_all else None
        return cls(matrix, flags, remainder, matrix, factors, scalar, scalar)


def decay_matrix(c: Array) -> Array:
    """Returns G. It masks before the exponential, which would overflow above the diagonal."""
    shape = (c.shape[0], c.shape[0])
    return jnp.exp(jnp.where(iota(shape, 0) >= iota(shape, 1), c[:, None] - c[None, :], -jnp.inf))
