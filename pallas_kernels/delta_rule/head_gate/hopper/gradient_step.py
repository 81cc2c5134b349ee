"""A step of the gradient kernel: a pair of chunks, taken as one. With w = exp(c_last − c) ∘ β:

    M = dO Eᵀ ∘ G ∘ βᵀ                        N = −strict_lower(dV Eᵀ ∘ G ∘ βᵀ)

    X = exp(c) ∘ dO Sᵀ + M K                  dQ += X                    what the queries read
    Y = −exp(c) ∘ dV Sᵀ + N K                 dK += Y + Z                what the keys read
    Z = w ∘ E dS'ᵀ + Mᵀ Q + Nᵀ K                                         what the keys write

    β ∘ dβ = row_sums(K ∘ Z)                  dc = row_sums(Q ∘ X + K ∘ Y − K ∘ Z)

E and dV do not depend on the chunks' size, so these hold for any. A pair takes a quarter more
matmuls than its two chunks would, and half as many states.

Most of dc cancels in dg, and does so to float32's precision, since M and N are rounded only once.
Where a chunk is ill-conditioned that one rounding is too much, and their remainders are added too.
The rest is as in `../triton/gradients.py`.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.tiles import pick
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.numerics import NORM_EPSILON, SMALL_BETA
from pallas_kernels.delta_rule.head_gate.hopper.decay import weigh
from pallas_kernels.delta_rule.head_gate.hopper.gradient_inputs import Slot, Step, Vector, Workspace
from pallas_kernels.delta_rule.scan.hopper.pipeline import HALVES
from pallas_kernels.delta_rule.scan.job import ScanResults
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.mosaic.masks import lower_triangle
from pallas_kernels.mosaic.moves import (
    Window,
    clear_rows,
    load_tile,
    round_to_bfloat16,
    store_tile,
    sync,
)
from pallas_kernels.mosaic.permuted import load_permuted, store_permuted
from pallas_kernels.mosaic.registers import afresh, materialize
from pallas_kernels.mosaic.tiles import to_bfloat16, widen, zeros
from pallas_kernels.mosaic.vectors import by_row, diagonal, load_vector, zero_vector
from pallas_kernels.mosaic.wgmma import Pair, Transposed, add_matmuls, matmul
from pallas_kernels.runtime.launch import Index, Ref

_LEAST_BETA = 2.0**-60  # dβ is found by dividing by β, so this stands in for 0.
_QUERIES, _KEYS = range(2)  # Also M and N, through which they read.
_DKeys = list[list[Array]]  # dQ and dK with the norms held constant, a tile for each half.


class _Sums(NamedTuple):
    d_keys: _DKeys
    dc: Array
    written: Array  # β dβ


class PairGradients(NamedTuple):
    """A warpgroup's part of a pair: the rows of one chunk."""

    memory: Workspace
    step: Step
    own: Index  # The chunk's number.
    results: ScanResults
    ill_conditioned: Ref  # As in `ScanOutputs`.
    out: Tokens

    def run(self) -> None:
        """Takes the steps of all the key head's value heads."""
        step, settings, norms = self.step, self.step.first.settings, self._take_keys()

        def add_head(member: Index, d_keys: _DKeys) -> _DKeys:
            pl.when(member > 0)(lambda: sync(everyone=True))
            later = step._replace(number=step.number + member, member=member)
            own = self._replace(step=later)
            return own._add_head(norms, d_keys)

        blank = [[zeros() for _ in HALVES] for _ in range(2)]
        d_keys = lax.fori_loop(0, settings.members, add_head, blank)
        for which, norm in enumerate(norms) if settings.normalize else ():
            project = partial(_project, self._keys(which), norm)
            d_keys[which] = lax.cond(self._length > 0, project, lambda x: x, d_keys[which])
        sync(everyone=True)
        for ref, halves in zip((self.out.q, self.out.k), d_keys, strict=True):
            for half, dx in enumerate(halves):
                corner = self._position, step.key_head, half * SIDE
                store_permuted(dx, ref, corner, 0, self._length)

    def _take_keys(self) -> list[Array]:
        """Permutes q and k in place, as the states' keys are. Returns their inverse norms."""
        self._await(self.memory.keys_arrived, Slot.QUERIES, Slot.KEYS)
        norms = []
        for which in range(2):
            squares = zero_vector()
            for ref in self._keys(which):
                x = load_permuted(ref)
                store_tile(ref, x if x.dtype == jnp.bfloat16 else to_bfloat16(widen(x)))
                squares += jnp.sum(widen(x) ** 2, axis=1)
            norms.append(lax.rsqrt(squares + NORM_EPSILON))
        return norms if self.step.first.settings.normalize else [zero_vector() + 1] * 2

    def _add_head(self, norms: list[Array], d_keys: _DKeys) -> _DKeys:
        memory, step, scale = self.memory, self.step, self.step.first.settings.scale
        starts = step.first.position, step.first.position + pick(step.length(1) > 0, SIDE, 0)
        ill_conditioned = sum(self.ill_conditioned[x, step.block_and_head[1]] for x in starts)
        beta = load_vector(self._vector(Vector.WEIGHT))
        beta = jnp.where(jnp.abs(beta) < _LEAST_BETA, _LEAST_BETA, beta)
        c_last = memory.vector(Vector.LOG2_DECAY, 1)[SIDE - 1]
        self._await(memory.states_arrived, Slot.ERRORS)
        self._vector(Vector.WEIGHT)[...] = weights = beta * norms[_KEYS]

        def from_d_state(sums: _Sums) -> _Sums:
            states = zip(self._tiles(Slot.STATE), self._tiles(Slot.D_STATE), strict=True)
            shared = sum(_dots(a, _load(b)) for a, b in states) * jnp.exp2(c_last)
            (d_keys, _, written), factors = sums, weights * jnp.exp2(c_last - self._c())
            for half in HALVES:
                z = self._with_state(Slot.ERRORS, Slot.D_STATE, half)
                dots, d_keys = self._add(d_keys, _KEYS, half, z, factors)
                written += dots * factors
            return _Sums(d_keys, shared, written)

        # A sequence's first pair often has no state, and its last one no gradient of one.
        kept = self.results.states, self.results.d_states
        flags = (x.place(step.first, reverse=bool(i))[1] for i, x in enumerate(kept))
        has_state, has_d_state = (x is None or x for x in flags)
        sums = _Sums(d_keys, zero_vector(), zero_vector())
        sums = lax.cond(has_d_state, from_d_state, lambda x: x, sums)
        carried = sums.written + sums.dc

        self._await(memory.d_tokens_arrived, Slot.D_OUT, Slot.D_VALUES)
        if self.out.q.dtype == jnp.float16:
            for tile in (*self._tiles(Slot.D_OUT), *self._tiles(Slot.D_VALUES)):
                round_to_bfloat16(tile)
        sync(first_two=True, fence=True)
        sums = lax.cond(
            ill_conditioned != 0, partial(self._add_remainders, norms), lambda x: x, sums
        )

        places = {_QUERIES: Slot.D_STATE, _KEYS: Slot.D_OUT}  # Of M and N, once they are free.
        for which, source in enumerate((Slot.D_OUT, Slot.D_VALUES)):
            direct = self._store_matrix(which, norms[which], places[which])
            factors = by_row(jnp.exp2(self._c()) * norms[which] * (scale, -1)[which])
            for half in HALVES:
                read = partial(self._from_state, source, half, factors)
                x = lax.cond(has_state, read, zeros)
                if half == 0 or which == _KEYS:
                    sync(everyone=half == 1, fence=half == 0)
                sums = self._add_reads(sums, which, places[which], half, x)
                if (which, half) == (_QUERIES, 1):
                    sync()  # All warps are done with dO.
        sums = self._add_writes(sums, places)

        self._vector(Vector.TO_EARLIER_GATES)[...] = sums.dc
        self._vector(Vector.TO_LATER_GATES)[...] = carried
        d_beta = jnp.where(beta < SMALL_BETA, sums.written, direct) / beta
        Window(self.out.beta, (self._position, step.column), (0,)).write(d_beta, self._length)
        return sums.d_keys

    def _store_matrix(
        self, which: int, norms: Array, place: Slot, remainder: bool = False
    ) -> Array:
        """Stores this chunk's rows of M or N. Returns the diagonal of dO Eᵀ or dV Eᵀ."""
        scale = (self.step.first.settings.scale, -1)[which]
        lefts = self._tiles((Slot.D_OUT, Slot.D_VALUES)[which])
        rows = self._c() + jnp.log2(norms * abs(scale))

        def store(other: Index, _: Array) -> Array:
            rights = map(Transposed, self._tiles(Slot.ERRORS, other))
            raw = matmul(*zip(lefts, rights, strict=True))
            visible = lower_triangle(which + (other - self.own) * SIDE)
            vectors = (self.memory.vector(x, other) for x in (Vector.LOG2_DECAY, Vector.WEIGHT))
            options = {"negate": scale < 0, "with_remainder": remainder}
            direct = materialize(diagonal(raw))
            matrix = weigh(raw, visible, rows, *vectors, dtype=jnp.bfloat16, **options)
            store_tile(self._tile(place, self.own, other), matrix[1] if remainder else matrix)
            return direct

        return lax.fori_loop(0, self._chunks_read, store, zero_vector())

    def _add_reads(
        self, sums: _Sums, which: int, place: Slot, half: int, start: Array | None
    ) -> _Sums:
        """Adds a half of X or Y, given the state's part of it."""

        def add(other: Index, x: Array | None) -> Array:
            pair = self._tile(place, self.own, other), self._keys(_KEYS, other)[half]
            return matmul(pair) if x is None else add_matmuls((x, pair))[0]

        x = lax.fori_loop(0, self._chunks_read - 1, add, add(self.own, start))
        dots, d_keys = self._add(sums.d_keys, which, half, x)
        return _Sums(d_keys, sums.dc + dots, sums.written)

    def _add_writes(self, sums: _Sums, places: dict[int, Slot]) -> _Sums:
        """Adds the part of Z that comes from M or N, or from both."""

        def pairs(half: int, other: Index) -> list[Pair]:
            return [
                (Transposed(self._tile(place, other, self.own)), self._keys(which, other)[half])
                for which, place in places.items()
            ]

        def add(half: int, other: Index, z: Array) -> Array:
            return add_matmuls((z, *pairs(half, other)))[0]

        stop = pick(self.step.length(1) > 0, 2, 1)
        for half in HALVES:
            z = lax.fori_loop(
                self.own + 1, stop, partial(add, half), matmul(*pairs(half, self.own))
            )
            dots, d_keys = self._add(sums.d_keys, _KEYS, half, z)
            sums = _Sums(d_keys, sums.dc - dots, sums.written + dots)
        return sums

    def _add_remainders(self, norms: list[Array], sums: _Sums) -> _Sums:
        for which, norm in enumerate(norms):
            self._store_matrix(which, norm, Slot.D_STATE, remainder=True)
            sync(first_two=True, fence=True)
            for half in HALVES:
                sums = self._add_reads(sums, which, Slot.D_STATE, half, None)
            sums = self._add_writes(sums, {which: Slot.D_STATE})
            sync(first_two=True)
        return sums

    def _add(
        self, d_keys: _DKeys, which: int, half: int, x: Array, factors: Array | None = None
    ) -> tuple[Array, _DKeys]:
        """Each row's dot product with its q or k, and `d_keys` with the rows added."""

        def add(total: Array) -> tuple[Array, Array]:
            total += x if factors is None else x * by_row(factors)
            return _dots(self._keys(which)[half], x), total

        # The branch also keeps ptxas from starting the next matmul first, and spilling.
        d_keys = [list(halves) for halves in d_keys]
        dots, d_keys[which][half] = lax.cond(
            self._length > 0, add, lambda total: (zero_vector(), total), d_keys[which][half]
        )
        return dots, d_keys

    def _from_state(self, tokens: Slot, half: int, factors: Array) -> Array:
        return self._with_state(tokens, Slot.STATE, half) * factors

    def _with_state(self, tokens: Slot, state: Slot, half: int) -> Array:
        return matmul(*((x, self._tile(state, i, half)) for i, x in enumerate(self._tiles(tokens))))

    def _await(self, arrival: Ref, *slots: Slot) -> None:
        plgpu.barrier_wait(arrival)

        @pl.when((self._length < SIDE) & (self._length > 0))
        def _() -> None:  # The next sequence may hold NaN.
            for tile in (x for which in slots for x in self._tiles(which)):
                clear_rows(tile, self._length)
            sync(fence=True)

    def _tile(self, which: Slot, row: Index, column: Index) -> Ref:
        return self.memory.tile(which, self.step.number, row, column)

    def _tiles(self, which: Slot, row: Index | None = None) -> list[Ref]:
        """A row of a slot, or else this warpgroup's."""
        return [self._tile(which, self.own if row is None else row, x) for x in HALVES]

    def _keys(self, which: int, chunk: Index | None = None) -> list[Ref]:
        return self._tiles((Slot.QUERIES, Slot.KEYS)[which], chunk)

    def _vector(self, which: Vector) -> Ref:
        return self.memory.vector(which, self.own)

    def _c(self) -> Array:
        return load_vector(self._vector(Vector.LOG2_DECAY))

    @property
    def _position(self) -> Index:
        return afresh(self.step.first.position) + self.own * SIDE

    @property
    def _length(self) -> Index:
        return self.step.length(self.own)

    @property
    def _chunks_read(self) -> Index:
        """Up to this one, and none if it is empty."""
        return pick(self._length > 0, self.own + 1, 0)


def _project(refs: list[Ref], norm: Array, halves: list[Array]) -> list[Array]:
    """Takes a gradient through the norm."""
    along = by_row(sum(map(_dots, refs, halves)) * norm * norm)
    return [dx - _load(ref) * along for ref, dx in zip(refs, halves, strict=True)]


def _load(ref: Ref) -> Array:
    return widen(load_tile(ref, jnp.bfloat16))


def _dots(ref: Ref, tile: Array) -> Array:
    return materialize(jnp.sum(_load(ref) * tile, axis=1))
