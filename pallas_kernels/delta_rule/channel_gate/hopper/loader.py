"""The gradient kernel's shared memory, and the copies that fill it.

A chunk's tiles take most of it, so there is no room for a ring. The next ones are fetched as
soon as the matmuls with the states are done, and q, k and g when their gradients have been found.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.channel_gate.hopper.channels import (
    ChunkSource,
    SharedChannels,
    gate_tiles_dtype,
)
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.hopper.pipeline import HALVES, state_window, window
from pallas_kernels.delta_rule.scan.job import ScanResults
from pallas_kernels.mosaic.layouts import SIDE, tiles
from pallas_kernels.mosaic.moves import clear_rows, round_to_bfloat16, sync
from pallas_kernels.mosaic.registers import afresh
from pallas_kernels.mosaic.vectors import load_vector
from pallas_kernels.runtime.launch import Index, Ref

D_OUT, D_VALUES, ERRORS = range(3)
_VECTORS = 7  # Per-token vectors that each warpgroup has room for.


class WorkItem(NamedTuple):
    """A chunk of a value head. It may lie past the end."""

    chunk: Chunk
    head: Index
    exists: Array


class Workspace(NamedTuple):
    """Shared memory. A leading axis of 2 is the warpgroup, and a trailing one the half of V."""

    keys: Ref  # q and k: [2, 2].
    scratch: Ref  # [2, 3]
    tokens: Ref  # dO, dV and E: [3, 2].
    states: Ref  # Sᵀ and dS'ᵀ: [2, 2, 2].
    matrices: Ref  # M and N: [2].
    vectors: Ref
    arrived: Ref
    channels_arrived: Ref

    @classmethod
    def allocate(cls, tokens: Tokens) -> "Workspace":
        return cls(
            tiles((2, 2), tokens.k.dtype),
            tiles((2, 3), gate_tiles_dtype(tokens)),
            tiles((3, 2), tokens.k.dtype),
            tiles((2, 2, 2), jnp.bfloat16),
            tiles((2,), jnp.bfloat16),
            plgpu.SMEM((2, _VECTORS, SIDE), jnp.float32),
            plgpu.Barrier(num_arrivals=14),
            plgpu.Barrier(num_arrivals=3, num_barriers=2),
        )


class Loader(NamedTuple):
    """Issues and awaits one warpgroup's copies."""

    inputs: Tokens
    sources: ScanResults
    memory: Workspace
    warpgroup: Index

    @property
    def half(self) -> Index:
        return afresh(self.warpgroup)

    @property
    def channels(self) -> SharedChannels:
        memory, own = self.memory, self.half
        q, k = (memory.keys.at[own, i] for i in range(2))
        return SharedChannels(q, k, memory.scratch.at[own, 2], memory.channels_arrived.at[own])

    def fetch_channels(self, item: WorkItem) -> None:
        source = ChunkSource(self.inputs, item.chunk, item.head)
        pl.when(item.exists)(lambda: self.channels.fetch(source, self.half))

    def fetch(self, item: WorkItem) -> None:
        sources, arrived, own = self.sources, self.memory.arrived, self.half
        copy = plgpu.copy_gmem_to_smem

        @pl.when(item.exists)
        def _() -> None:
            for which, ref in enumerate((sources.d_out, sources.d_values, sources.errors)):
                copy(window(ref, item.chunk.position, item.head, own), self._own(which), arrived)
            for which, states in enumerate((sources.states, sources.d_states)):
                for rows, tile in enumerate(self.state(which)):
                    place = item.chunk, item.head, rows, own
                    copy(state_window(states, *place, reverse=bool(which)), tile, arrived)

    def wait(self, tokens: Index) -> None:
        plgpu.barrier_wait(self.memory.arrived)

        @pl.when(tokens < SIDE)
        def _() -> None:  # The next sequence may hold NaN.
            for which in (D_OUT, D_VALUES, ERRORS):
                clear_rows(self._own(which), tokens)
            sync(everyone=True, fence=True)

        if self.sources.d_values.dtype == jnp.float16:
            for which in (D_OUT, D_VALUES):
                round_to_bfloat16(self._own(which))
            sync(everyone=True, fence=True)

    def tokens(self, which: Index) -> list[Ref]:
        return [self.memory.tokens.at[afresh(which), half] for half in HALVES]

    def matrix(self, which: Index) -> Ref:
        return self.memory.matrices.at[afresh(which)]

    def vector(self, which: int, half: Index | None = None) -> Ref:
        """A vector of this warpgroup's, or of the given one's."""
        return self.memory.vectors.at[self.half if half is None else half, int(which)]

    def total(self, which: int) -> Array:
        """The sum of both warpgroups' vectors."""
        return load_vector(self.vector(which, 0)) + load_vector(self.vector(which, 1))

    def state(self, which: int) -> list[Ref]:
        return [self.memory.states.at[self.half, which, half] for half in HALVES]

    def _own(self, which: int) -> Ref:
        return self.memory.tokens.at[which, self.half]
