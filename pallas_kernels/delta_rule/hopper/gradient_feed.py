"""The gradient kernel's shared memory, and the copies that fill it.

A value head's tiles take half of it, so there is no room for a ring. The next ones wait in the L2
cache, and are fetched as soon as the products with the states are through.
"""

import enum
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.chunks import Chunk, States
from pallas_kernels.delta_rule.hopper.decay import log2_gates
from pallas_kernels.delta_rule.hopper.homes import Errors
from pallas_kernels.delta_rule.hopper.pipeline import HALVES, Inputs, window
from pallas_kernels.launch import Index, Ref
from pallas_kernels.warpgroup import SIDE, indices, tiles
from pallas_kernels.warpgroup_moves import Window, clear_rows, load_woven, meet, round_to_bfloat16

D_OUT, D_VALUES, ERRORS = range(3)
G, LOG2_G, BETA = range(3)


class Vector(enum.IntEnum):
    """Numbers for each token. Each warpgroup writes a copy, or its share of a sum."""

    LOG2_DECAY = 0
    WEIGHT = 1  # β, over the key's norm.
    QUERY_SQUARES = 2
    KEY_SQUARES = 3
    ALONG_QUERY = 4  # q · dq
    ALONG_KEY = 5
    TO_EARLIER_GATES = 6  # dc, with the token's share of ⟨dS', S'⟩.
    TO_LATER_GATES = 7  # That share alone.
    WRITTEN = 8  # β dβ


class Sources(NamedTuple):
    """A launch argument: what the kernel reads, but for the errors."""

    inputs: Inputs  # With dO for v.
    d_values: Ref
    states: States
    d_states: States


class Workspace(NamedTuple):
    """An axis of 2 in front is for the halves of K, and one at the end for those of V."""

    landing: Ref  # q and k as they come: [2, 2].
    keys: Ref  # q and k, woven: [2, 2].
    tokens: Ref  # dO, dV and E: [3, 2].
    states: Ref  # Sᵀ and dS'ᵀ: [2, 2, 2].
    matrices: Ref  # M and N: [2].
    gates: Ref
    vectors: Ref
    keys_arrived: Ref
    keys_taken: Ref
    tokens_arrived: Ref  # With the gates.
    states_arrived: Ref
    head_taken: Ref


def workspace(dtype: Any) -> Workspace:
    return Workspace(
        tiles((2, 2), dtype),
        tiles((2, 2), jnp.bfloat16),
        tiles((3, 2), dtype),
        tiles((2, 2, 2), jnp.bfloat16),
        tiles((2,), jnp.bfloat16),
        plgpu.SMEM((3, SIDE), jnp.float32),
        plgpu.SMEM((2, len(Vector), SIDE), jnp.float32),
        plgpu.Barrier(num_arrivals=4),
        plgpu.Barrier(num_arrivals=2),
        plgpu.Barrier(num_arrivals=7),
        plgpu.Barrier(num_arrivals=4, num_barriers=2),
        plgpu.Barrier(num_arrivals=2),
    )


def token_count(chunk: Chunk) -> Index:
    return jnp.minimum(chunk.sequence.end - chunk.position, SIDE)


def fetch_chunk(
    sources: Sources, errors: Errors, memory: Workspace, key_head: Index, chunk: Chunk
) -> None:
    """The work of the warpgroup that fetches."""
    settings, inputs = chunk.settings, sources.inputs

    def each_tile(head: Index, copy: Callable[[Ref, Ref, Ref], None]) -> None:
        def copy_tokens(which: int, ref: Ref, head: Index) -> None:
            for half in HALVES:
                source = window(ref, chunk.position, head, half)
                copy(source, memory.tokens.at[which, half], memory.tokens_arrived)

        def copy_state(which: int, ref: Ref, slot: Index) -> None:
            for keys, values in itertools.product(HALVES, HALVES):
                source = ref.at[slot, head, pl.ds(values * SIDE, SIDE), pl.ds(keys * SIDE, SIDE)]
                copy(source, memory.states.at[keys, which, values], memory.states_arrived.at[which])

        copy_tokens(D_OUT, inputs.v, head)
        copy_tokens(D_VALUES, sources.d_values, head)
        errors.visit(settings, head, partial(copy_tokens, ERRORS))
        for which, states in enumerate((sources.states, sources.d_states)):
            slot, kept = states.place(chunk, reverse=bool(which))
            pl.when(kept is None or kept)(partial(copy_state, which, states.ref, slot))

    plgpu.barrier_wait(memory.keys_taken)
    meet()  # A warp that lagged could miss the barrier's phase.
    for half, which in itertools.product(HALVES, range(2)):
        source = window(inputs[which], chunk.position, key_head, half)
        plgpu.copy_gmem_to_smem(source, memory.landing.at[half, which], memory.keys_arrived)

    @pl.loop(key_head * settings.group, (key_head + 1) * settings.group)
    def _(head: Array) -> None:
        each_tile(head, lambda source, *_: plgpu.async_prefetch(source))
        g, beta = (
            Window(ref, (chunk.position, head), (0,)).read(token_count(chunk)).astype(jnp.float32)
            for ref in (inputs.g, inputs.beta)
        )
        plgpu.barrier_wait(memory.head_taken)
        each_tile(head, plgpu.copy_gmem_to_smem)
        for which, values in ((G, g), (LOG2_G, log2_gates(g)), (BETA, beta)):
            memory.gates.at[which][...] = values
        plgpu.barrier_arrive(memory.tokens_arrived)


class Feed(NamedTuple):
    """The other side of the copies, for the warpgroup that has a half of K."""

    sources: Sources
    memory: Workspace
    half: Index
    zero: Index = 0

    def anchored(self, counter: Index) -> "Feed":
        """Ties all addresses to a loop's counter. Found ahead of the loop, they would spill."""
        zero = counter >> 31
        return self._replace(half=self.half + zero, zero=zero)

    def release_keys(self) -> None:
        plgpu.barrier_arrive(self.memory.keys_taken)

    def release_head(self) -> None:
        plgpu.barrier_arrive(self.memory.head_taken)

    def take_keys(self, chunk: Chunk) -> list[Array]:
        """Its half of q and k, woven, and 0 past the chunk's tokens."""
        plgpu.barrier_wait(self.memory.keys_arrived)
        woven = (load_woven(self.memory.landing.at[self.half, which]) for which in range(2))
        exists = indices(0) < token_count(chunk)
        return [jnp.where(exists, x.astype(jnp.float32), 0.0) for x in woven]

    def await_tokens(self, chunk: Chunk) -> None:
        own = [self.memory.tokens.at[which, self.half] for which in (D_OUT, D_VALUES, ERRORS)]
        plgpu.barrier_wait(self.memory.tokens_arrived)

        @pl.when(token_count(chunk) < SIDE)
        def _() -> None:  # The next sequence may hold NaN.
            for tile in own:
                clear_rows(tile, token_count(chunk))
            meet(pair=True, fence=True)

        if self.sources.d_values.dtype == jnp.float16:
            for which in (D_OUT, D_VALUES):
                round_to_bfloat16(own[which])
            meet(pair=True, fence=True)

    def await_states(self, chunk: Chunk) -> None:
        def wait(which: int) -> None:
            plgpu.barrier_wait(self.memory.states_arrived.at[which])

        def clear(which: int) -> None:
            for tile in self.state(which):
                clear_rows(tile, 0)
            meet(fence=True)

        for which, states in enumerate((self.sources.states, self.sources.d_states)):
            _, kept = states.place(chunk, reverse=bool(which))
            lax.cond(kept is None or kept, partial(wait, which), partial(clear, which))

    def tokens(self, which: Index) -> list[Ref]:
        return [self.memory.tokens.at[which + self.zero, half] for half in HALVES]

    def matrix(self, which: Index) -> Ref:
        return self.memory.matrices.at[which + self.zero]

    def state(self, which: int) -> list[Ref]:
        return [self.memory.states.at[self.half, which, half] for half in HALVES]
