"""The shared memory through which the producers hand chunks to the consumers."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.scan.hopper.pipeline import KEY_STAGES
from pallas_kernels.mosaic.layouts import SIDE, tiles
from pallas_kernels.mosaic.vectors import columns
from pallas_kernels.runtime.launch import Index, Ref

MATRIX_STAGES = 3


class Vector(enum.IntEnum):
    """Per-token vectors of a chunk. The first three are those of the Triton kernels' `Factor`."""

    QUERY_READ = 0
    KEY_READ = 1  # Negated.
    KEY_WRITE = 2
    DECAY = 3  # exp(c_last), for each token alike.
    LOG2_DECAY = 4
    WEIGHT = 5  # β, over the key's norm.
    QUERY_NORM = 6  # Its inverse.
    ILL_CONDITIONED = 7  # In its first element.


class HeadRing(NamedTuple):
    """Ring buffers in shared memory, and their barriers.

    A ring of barriers has an even length, so that one producer sees every phase of a barrier.
    """

    keys: Ref  # q and k in halves: [KEY_STAGES, 2, 2].
    values: Ref  # What each consumer reads for a token, and then what it writes: [2, 2].
    matrices: Ref  # T and P: [MATRIX_STAGES, 2].
    remainder: Ref  # Of an ill-conditioned chunk's T. There is room for only one.
    vectors: Ref
    keys_arrived: Ref
    values_arrived: Ref
    prepared: Ref
    consumed: Ref

    @classmethod
    def allocate(cls, inputs: Tokens) -> "HeadRing":
        return cls(
            tiles((KEY_STAGES, 2, 2), inputs.k.dtype),
            tiles((2, 2), inputs.k.dtype),
            tiles((MATRIX_STAGES, 2), jnp.bfloat16),
            tiles((), jnp.bfloat16),
            plgpu.SMEM((MATRIX_STAGES, len(Vector), SIDE), jnp.float32),
            plgpu.Barrier(num_arrivals=4, num_barriers=KEY_STAGES),
            plgpu.Barrier(num_barriers=4),
            plgpu.Barrier(num_barriers=KEY_STAGES),
            plgpu.Barrier(num_arrivals=2, num_barriers=KEY_STAGES),
        )

    def vector(self, step: Index, which: Vector) -> Ref:
        return self.vectors.at[lax.rem(step, MATRIX_STAGES), int(which)]

    def columns(self, step: Index, which: Vector) -> Array:
        """A vector as a tile, with a token in each column."""
        return columns(self.vector(step, which))

    def ill_conditioned(self, step: Index) -> Array:
        return self.vector(step, Vector.ILL_CONDITIONED)[0] != 0

    def key_tile(self, step: Index, half: int, *, query: bool = False) -> Ref:
        return self.keys.at[lax.rem(step, KEY_STAGES), int(query), half]

    def matrix(self, step: Index, *, scores: bool) -> Ref:
        return self.matrices.at[lax.rem(step, MATRIX_STAGES), int(scores)]
