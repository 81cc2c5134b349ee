"""The gradient kernel's shared memory, and the copies that fill it.

A value head's tiles take half of it, so there is no room for a ring. The next ones wait in the L2
cache, and are fetched as soon as the products with the states are through.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.common.chunks import Chunk, States
from pallas_kernels.delta_rule.common.settings import Settings
from pallas_kernels.delta_rule.hopper.errors import Errors
from pallas_kernels.delta_rule.hopper.pipeline import HALVES, RuleInputs, window
from pallas_kernels.mosaic.moves import Window, clear_rows, round_to_bfloat16, sync
from pallas_kernels.mosaic.tiles import SIDE, indices, tiles, widen, zero_from
from pallas_kernels.mosaic.woven import load_woven
from pallas_kernels.runtime.launch import Index, Ref

D_OUT, D_VALUES, ERRORS = range(3)
Gates = tuple[Array, Array, Array]  # g, β and whether the chunk is crowded, as they are stored.


class GradientVector(enum.IntEnum):
    """Per-token vectors in shared memory. Each warpgroup writes a copy or a partial sum."""

    GATE = 0
    LOG2_DECAY = 1
    WEIGHT = 2  # β, over the key's norm.
    QUERY_SQUARES = 3
    KEY_SQUARES = 4
    ALONG_QUERY = 5  # q · dq
    ALONG_KEY = 6
    TO_EARLIER_GATES = 7  # dc, with the token's share of ⟨dS', S'⟩.
    TO_LATER_GATES = 8  # That share alone.
    WRITTEN = 9  # β dβ
    REMAINDER = 10  # Of dc.


class FeedSources(NamedTuple):
    """A launch argument: what the kernel reads, but for the errors."""

    inputs: RuleInputs  # With dO for v.
    d_values: Ref
    states: States
    d_states: States
    crowded: Ref  # As in `Written`.


class Turn(NamedTuple):
    """A unit of the kernel's work: a chunk's block of a value head. It may lie past the end."""

    chunk: Chunk
    head: Index
    exists: Array
    block: Index = 0  # Of 128 value columns.


class Workspace(NamedTuple):
    """Shared memory. A leading axis of 2 is the warpgroup, and a trailing one the half of V."""

    landing: Ref  # q and k as they come: [2, 2].
    keys: Ref  # q and k, woven: [2, 2].
    tokens: Ref  # dO, dV and E: [3, 2].
    states: Ref  # Sᵀ and dS'ᵀ: [2, 2, 2].
    matrices: Ref  # M and N: [2].
    vectors: Ref
    keys_arrived: Ref
    tokens_arrived: Ref
    states_arrived: Ref


def workspace(dtype: Any) -> Workspace:
    return Workspace(
        tiles((2, 2), dtype),
        tiles((2, 2), jnp.bfloat16),
        tiles((3, 2), dtype),
        tiles((2, 2, 2), jnp.bfloat16),
        tiles((2,), jnp.bfloat16),
        plgpu.SMEM((2, len(GradientVector), SIDE), jnp.float32),
        plgpu.Barrier(num_arrivals=2, num_barriers=2),
        plgpu.Barrier(num_arrivals=6),
        plgpu.Barrier(num_arrivals=2, num_barriers=4),
    )


class Feed(NamedTuple):
    """Issues and awaits one warpgroup's copies."""

    settings: Settings
    sources: FeedSources
    errors: Errors
    memory: Workspace
    half: Index
    zero: Index = 0

    def anchored(self, counter: Index) -> "Feed":
        """Makes addresses depend on the loop counter. Hoisted out of the loop, they would spill."""
        zero = zero_from(counter)
        return self._replace(half=self.half + zero, zero=zero)

    def fetch_keys(self, position: Index, key_head: Index) -> None:
        for which, ref in enumerate(self.sources.inputs[:2]):
            plgpu.copy_gmem_to_smem(
                window(ref, position, key_head, self.half),
                self.memory.landing.at[self.half, which],
                self.memory.keys_arrived.at[self.half],
            )

    def take_keys(self, tokens: Index) -> list[Array]:
        """Loads this warpgroup's half of q and k, in woven order and with 0 past the last token."""
        plgpu.barrier_wait(self.memory.keys_arrived.at[self.half])
        woven = (load_woven(self.memory.landing.at[self.half, which]) for which in range(2))
        return [jnp.where(indices(0) < tokens, widen(x), 0.0) for x in woven]

    def warm(self, turn: Turn) -> None:
        """Prefetches a turn's tiles into the L2 cache."""
        self._each_copy(turn, lambda source, *_: plgpu.async_prefetch(source))

    def fetch_tiles(self, turn: Turn) -> None:
        self._each_copy(turn, plgpu.copy_gmem_to_smem)

    def fetch(self, turn: Turn) -> Gates:
        self.fetch_tiles(turn)
        position, end = turn.chunk.position, turn.chunk.sequence.end
        corner = jnp.where(turn.exists, position, 0), turn.head
        g, beta = (
            Window(ref, corner, (0,)).read(jnp.where(turn.exists, end - position, 0))
            for ref in (self.sources.inputs.g, self.sources.inputs.beta)
        )
        return g, beta, self.sources.crowded[corner]

    def _each_copy(self, turn: Turn, copy: Callable[[Ref, Ref, Ref], None]) -> None:
        def copy_tokens(which: int, ref: Ref, head: Index) -> None:
            source = window(ref, turn.chunk.position, head, 2 * turn.block + self.half)
            copy(source, self._own(which), self.memory.tokens_arrived)

        def copy_state(which: int, states: States) -> None:
            slot, kept = states.place(turn.chunk, reverse=bool(which))

            @pl.when(kept is None or kept)
            def _() -> None:
                for half, tile in enumerate(self.state(which)):
                    place = (
                        pl.ds((2 * turn.block + half) * SIDE, SIDE),
                        pl.ds(self.half * SIDE, SIDE),
                    )
                    copy(states.ref.at[slot, turn.head, *place], tile, self._arrival(which))

        @pl.when(turn.exists)
        def _() -> None:
            copy_tokens(D_OUT, self.sources.inputs.v, turn.head)
            copy_tokens(D_VALUES, self.sources.d_values, turn.head)
            self.errors.visit(self.settings, turn.head, partial(copy_tokens, ERRORS))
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

    def state(self, which: int) -> list[Ref]:
        return [self.memory.states.at[self.half, which, half] for half in HALVES]

    def _own(self, which: int) -> Ref:
        return self.memory.tokens.at[which, self.half]

    def _arrival(self, which: int) -> Ref:
        return self.memory.states_arrived.at[2 * self.half + which]
