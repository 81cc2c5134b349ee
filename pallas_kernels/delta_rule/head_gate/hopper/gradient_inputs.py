"""The gradient kernel's shared memory, and the warpgroup that fills it and writes dg.

A pair of chunks of one value head takes all of that memory, so there is no room for a ring. The
next tiles are fetched as soon as their places are free. All warpgroups meet for that twice in a
step: when the states have been used, and at its end.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.tiles import pick, program_index
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.numerics import MIN_LOG_DECAY
from pallas_kernels.delta_rule.head_gate.hopper.decay import log2_gates
from pallas_kernels.delta_rule.scan.chunks import Chunk, States
from pallas_kernels.delta_rule.scan.hopper.errors import visit_head
from pallas_kernels.delta_rule.scan.hopper.pipeline import state_window, window
from pallas_kernels.delta_rule.scan.job import ScanResults
from pallas_kernels.mosaic.layouts import SIDE, tiles
from pallas_kernels.mosaic.moves import Window, sync
from pallas_kernels.mosaic.registers import afresh
from pallas_kernels.mosaic.vectors import accumulate, load_vector
from pallas_kernels.runtime.launch import Index, Ref

PAIR = 2 * SIDE


class Slot(enum.IntEnum):
    """Places for 2 × 2 tiles. The last two swap at every step."""

    QUERIES = 0
    KEYS = 1
    ERRORS = 2
    STATE = 3
    D_OUT = 4
    D_VALUES = 5
    D_STATE = 6


class Vector(enum.IntEnum):
    """Per-token vectors."""

    LOG2_DECAY = 0
    WEIGHT = 1  # β, and then β over the key's norm.
    TO_EARLIER_GATES = 2  # dc, with the token's share of ⟨dS', S'⟩.
    TO_LATER_GATES = 3  # That share alone.


class Workspace(NamedTuple):
    """Shared memory. It holds float16 tiles only until they are rounded to bfloat16."""

    slots: Ref
    vectors: Ref
    keys_arrived: Ref  # q and k.
    states_arrived: Ref  # S, dS' and E.
    d_tokens_arrived: Ref  # dO and dV.

    @classmethod
    def allocate(cls, dtype: DTypeLike) -> "Workspace":
        vectors = plgpu.SMEM((len(Vector), 2, SIDE), jnp.float32)
        arrivals = (plgpu.Barrier(num_arrivals=4 * slots) for slots in (2, 3, 2))
        return cls(tiles((4 * len(Slot),), dtype), vectors, *arrivals)

    def tile(self, which: Slot, step: Index, row: Index, column: Index) -> Ref:
        """The next dS' arrives where dV was, since M has taken the place of this one."""
        sign = {Slot.D_VALUES: 4, Slot.D_STATE: -4}.get(which, 0)
        place = 2 * afresh(row) + column + (sign and sign * (afresh(step) & 1))
        return self.slots.at[place + 4 * int(which)]

    def vector(self, which: Vector, *chunk: Index) -> Ref:
        return self.vectors.at[int(which), *map(afresh, chunk)]


class Step(NamedTuple):
    """A pair of chunks, for one block of 128 value columns. It may lie past the partition's end."""

    number: Index
    first: Chunk
    key_head: Index
    member: Index  # Among the blocks of the key head's value heads.
    exists: Array

    @property
    def column(self) -> Index:
        """In dg and dβ."""
        return self.key_head * self.first.settings.members + self.member

    @property
    def block_and_head(self) -> tuple[Index, ...]:
        return program_index(self.first.settings.wide_blocks, program=self.column)

    def length(self, chunk: Index) -> Index:
        """The sequence's tokens from a chunk's first on."""
        return self.first.sequence.end - afresh(self.first.position) - chunk * SIDE


class Loader(NamedTuple):
    tokens: Tokens
    results: ScanResults
    dg_ref: Ref
    memory: Workspace

    def start(self, step: Step) -> None:
        gates = self._read_gates(step)
        self._fetch_keys(step)
        self._share_gates(gates)
        self._fetch_states(step)
        sync(everyone=True)
        self._fetch_tokens(step)

    def serve(self, step: Step, following: Step) -> None:
        gates, clamped = self._read_gates(following), [g for g, _ in self._read_gates(step)]
        sync(everyone=True)
        self._fetch_states(following)
        self._share_gates(gates)
        sync(everyone=True)
        self._fetch_keys(following)
        self._fetch_tokens(following)
        to_earlier, to_later = Vector.TO_EARLIER_GATES, Vector.TO_LATER_GATES
        accumulate(self.memory.vector(to_earlier), reverse=True)
        accumulate(self.memory.vector(to_later), exclusive=True)
        sync()
        for chunk, g in enumerate(clamped):
            dg = sum(load_vector(self.memory.vector(x, chunk)) for x in (to_earlier, to_later))
            out = Window(self.dg_ref, (step.first.position + chunk * SIDE, step.column), (0,))
            out.write(jnp.where(g < MIN_LOG_DECAY, 0.0, dg), step.length(chunk))

    def _read_gates(self, step: Step) -> list[list[Array]]:
        """g and β of each chunk."""

        def read(ref: Ref, chunk: int) -> Array:
            count = pick(step.exists, step.length(chunk), 0)
            start = pick(count > 0, step.first.position + chunk * SIDE, 0)
            corner = start, step.block_and_head[1]
            return Window(ref, corner, (0,)).read(count).astype(jnp.float32)

        return [[read(x, chunk) for x in (self.tokens.g, self.tokens.beta)] for chunk in range(2)]

    def _share_gates(self, gates: list[list[Array]]) -> None:
        for chunk, (g, beta) in enumerate(gates):
            self.memory.vector(Vector.LOG2_DECAY, chunk)[...] = log2_gates(g)
            self.memory.vector(Vector.WEIGHT, chunk)[...] = beta
        sync()
        accumulate(self.memory.vector(Vector.LOG2_DECAY))

    def _fetch_states(self, step: Step) -> None:
        (block, head), arrival = step.block_and_head, self.memory.states_arrived

        def fetch(which: Slot, states: States) -> None:
            def source(row: Index, half: Index) -> Ref:
                place = step.first, head, 2 * block + row, half
                return state_window(states, *place, reverse=which is Slot.D_STATE)

            self._fetch(step, which, arrival, source)

        @pl.when(step.exists)
        def _() -> None:
            fetch(Slot.D_STATE, self.results.d_states)
            fetch(Slot.STATE, self.results.states)
            errors = partial(self._fetch_rows, step, Slot.ERRORS, arrival, block)
            visit_head(self.results.errors, step.first.settings.group, head, errors)

    def _fetch_keys(self, step: Step) -> None:
        @pl.when(step.exists & (step.member == 0))
        def _() -> None:
            for which, ref in ((Slot.KEYS, self.tokens.k), (Slot.QUERIES, self.tokens.q)):
                self._fetch_rows(step, which, self.memory.keys_arrived, 0, ref, step.key_head)

    def _fetch_tokens(self, step: Step) -> None:
        @pl.when(step.exists)
        def _() -> None:
            (block, head), results = step.block_and_head, self.results
            for which, ref in ((Slot.D_OUT, results.d_out), (Slot.D_VALUES, results.d_values)):
                self._fetch_rows(step, which, self.memory.d_tokens_arrived, block, ref, head)

    def _fetch_rows(
        self, step: Step, which: Slot, arrival: Ref, block: Index, ref: Ref, head: Index
    ) -> None:
        def source(chunk: Index, half: Index) -> Ref:
            first = pick(step.length(chunk) > 0, 2 * block, 4)
            return window(ref, step.first.position + chunk * SIDE, head, first + half)

        self._fetch(step, which, arrival, source)

    def _fetch(self, step: Step, which: Slot, arrival: Ref, source: Callable[..., Ref]) -> None:
        """What is absent, a state or a second chunk, is read from outside its array, as 0."""

        @pl.loop(0, 4)
        def _(i: Array) -> None:
            row, half = i >> 1, i & 1
            plgpu.copy_gmem_to_smem(
                source(row, half), self.memory.tile(which, step.number, row, half), arrival
            )
