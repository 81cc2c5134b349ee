"""The gradient kernel's shared memory, and the copies that fill it.

A value head's tiles take half of it, so there is no room for a ring. The next ones wait in the L2
cache, and are fetched as soon as the matmuls with the states are done.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.delta_rule.scan.chunks import Chunk, States
from pallas_kernels.delta_rule.scan.hopper.errors import visit_head
from pallas_kernels.delta_rule.scan.hopper.pipeline import HALVES, window
from pallas_kernels.delta_rule.scan.job import ScanResults
from pallas_kernels.mosaic.layouts import SIDE, tiles
from pallas_kernels.mosaic.moves import clear_rows, round_to_bfloat16, sync
from pallas_kernels.mosaic.registers import zero_from
from pallas_kernels.mosaic.vectors import load_vector
from pallas_kernels.runtime.launch import Index, Ref

D_OUT, D_VALUES, ERRORS = range(3)
VECTORS = 11  # Per-token vectors that each warpgroup has room for.


class WorkItem(NamedTuple):
    """A unit of the kernel's work: a chunk's block of a value head. It may lie past the end."""

    chunk: Chunk
    head: Index
    exists: Array
    block: Index = 0  # Of 128 value columns.


class Workspace(NamedTuple):
    """Shared memory. A leading axis of 2 is the warpgroup, and a trailing one the half of V."""

    staging: Ref  # q and k as they come: [2, 2].
    keys: Ref  # q and k, permuted, or the variant's scratch tiles: [2, key_tiles].
    tokens: Ref  # dO, dV and E: [3, 2].
    states: Ref  # Sᵀ and dS'ᵀ: [2, 2, 2].
    matrices: Ref  # M and N: [2].
    vectors: Ref
    keys_arrived: Ref
    tokens_arrived: Ref
    states_arrived: Ref


def workspace(dtype: DTypeLike, key_tiles: int = 2) -> Workspace:
    return Workspace(
        tiles((2, 2), dtype),
        tiles((2, key_tiles), jnp.bfloat16),
        tiles((3, 2), dtype),
        tiles((2, 2, 2), jnp.bfloat16),
        tiles((2,), jnp.bfloat16),
        plgpu.SMEM((2, VECTORS, SIDE), jnp.float32),
        plgpu.Barrier(num_arrivals=2, num_barriers=2),
        plgpu.Barrier(num_arrivals=6),
        plgpu.Barrier(num_arrivals=2, num_barriers=4),
    )


class Loader(NamedTuple):
    """Issues and awaits one warpgroup's copies."""

    sources: ScanResults
    group: int  # Of `sources.errors`; see `visit_head`.
    memory: Workspace
    half: Index
    zero: Index = 0

    def unhoisted_at(self, counter: Index) -> "Loader":
        """Makes addresses depend on the loop counter. Hoisted out of the loop, they would spill."""
        zero = zero_from(counter)
        return self._replace(half=self.half + zero, zero=zero)

    def prefetch(self, item: WorkItem) -> None:
        """Prefetches an item's tiles into the L2 cache."""
        self._each_copy(item, lambda source, *_: plgpu.async_prefetch(source))

    def fetch_tiles(self, item: WorkItem) -> None:
        self._each_copy(item, plgpu.copy_gmem_to_smem)

    def _each_copy(self, item: WorkItem, copy: Callable[[Ref, Ref, Ref], None]) -> None:
        def copy_tokens(which: int, ref: Ref, head: Index) -> None:
            source = window(ref, item.chunk.position, head, 2 * item.block + self.half)
            copy(source, self._own(which), self.memory.tokens_arrived)

        def copy_state(which: int, states: States) -> None:
            entry, kept = states.place(item.chunk, reverse=bool(which))

            @pl.when(kept is None or kept)
            def _() -> None:
                for half, tile in enumerate(self.state(which)):
                    values = pl.ds((2 * item.block + half) * SIDE, SIDE)
                    keys = pl.ds(self.half * SIDE, SIDE)
                    copy(states.ref.at[entry, item.head, values, keys], tile, self._arrival(which))

        @pl.when(item.exists)
        def _() -> None:
            copy_tokens(D_OUT, self.sources.d_out, item.head)
            copy_tokens(D_VALUES, self.sources.d_values, item.head)
            visit_head(self.sources.errors, self.group, item.head, partial(copy_tokens, ERRORS))
            copy_state(0, self.sources.states)
            copy_state(1, self.sources.d_states)

    def await_tokens(self, tokens: Index) -> None:
        plgpu.barrier_wait(self.memory.tokens_arrived)

        @pl.when(tokens < SIDE)
        def _() -> None:  # The next sequence may hold NaN.
            for which in (D_OUT, D_VALUES, ERRORS):
                clear_rows(self._own(which), tokens)
            sync(everyone=True, fence=True)

        if self.sources.d_values.dtype == jnp.float16:
            for which in (D_OUT, D_VALUES):
                round_to_bfloat16(self._own(which))
            sync(everyone=True, fence=True)

    def await_states(self, chunk: Chunk) -> None:
        def wait(which: int) -> None:
            plgpu.barrier_wait(self._arrival(which))

        def clear(which: int) -> None:
            for tile in self.state(which):
                clear_rows(tile, 0)
            sync(fence=True)

        for which, states in enumerate((self.sources.states, self.sources.d_states)):
            _, kept = states.place(chunk, reverse=bool(which))
            lax.cond(kept is None or kept, partial(wait, which), partial(clear, which))

    def tokens(self, which: Index) -> list[Ref]:
        return [self.memory.tokens.at[which + self.zero, half] for half in HALVES]

    def matrix(self, which: Index) -> Ref:
        return self.memory.matrices.at[which + self.zero]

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

    def _arrival(self, which: int) -> Ref:
        return self.memory.states_arrived.at[2 * self.half + which]
