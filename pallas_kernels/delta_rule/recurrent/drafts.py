"""Up to eight tokens of the recurrent kernel at once, for bfloat16 keys and one gate a head.

Token by token, each step waits for two sums over K. Here the tensor cores read the state for all
keys and queries at once, `Y = [V | 0] − exp(c) ∘ Sᵀ[K | Q]`, with c the running sum of g. Each
token's error then corrects the columns after it, which leaves `Y = [E | −O]`. The state moves on
only where it is written, so drafts cost little more than reading it.

A warp has 16 columns of the state, of which a thread has two, with four of every 16 keys. The
state and E enter the matmuls with their remainders. A token's NaN reaches no token before it.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import lanes
from pallas_kernels.common.tiles import div, iota, load_float
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.numerics import MIN_LOG_DECAY, NORM_EPSILON, nan_if_growing
from pallas_kernels.delta_rule.common.states import StateOrder
from pallas_kernels.runtime.launch import Index, Ref

DRAFTS = 8
DRAFT_WIDTH, WARPS = 64, 4  # A program's columns, and its warps.

Block = list[Array]
"""A 16 × 8 block, in the layout of an `mma` accumulator. Of Sᵀ, a thread has two keys in it."""


def serves(tokens: Tokens) -> bool:
    key_size, value_size = tokens.k.shape[-1], tokens.v.shape[-1]
    fits = key_size <= 128 and key_size % 16 == 0 and value_size % DRAFT_WIDTH == 0
    return fits and tokens.k.dtype == jnp.bfloat16 and not tokens.gates.has_channels


def _thread() -> tuple[Array, Array, Array]:
    """The thread's row and pair in a block, and its first column among the program's."""
    thread = iota((WARPS * lanes.WARP,), 0)
    return thread >> 2 & 7, thread & 3, thread >> 2 << 1


class DraftTile(NamedTuple):
    """The `StateTile` of a program that starts at `column`."""

    order: StateOrder
    head: Index
    column: Index

    def read(self, ref: Ref | None, index: Index, where: Array | None) -> list[Block]:
        blank, first = jnp.zeros(WARPS * lanes.WARP, jnp.float32), self._first()
        state = [[blank] * 4 for _ in range(self.order.key_size // 8)]
        for run in self._runs() if ref is not None else ():
            found = lanes.load_run(ref, index, first, size=len(run), skip=run[0][0], where=where)
            for (_, block, i), value in zip(run, found, strict=True):
                state[block][i] = value.astype(jnp.float32)
        return state

    def write(self, ref: Ref, index: Index, state: list[Block], where: Array | None) -> None:
        first = self._first()
        for run in self._runs():
            values = [state[block][i] for _, block, i in run]
            lanes.store_run(ref, index, first, values=values, skip=run[0][0], where=where)

    def _first(self) -> Array:
        (heads, keys, values), (_, pair, column) = self.order.strides, _thread()
        return self.head * heads + 4 * pair * keys + (self.column + column) * values

    def _runs(self) -> list[list[tuple[int, int, int]]]:
        """For each of a thread's elements: its distance from the first, its block and its place."""
        (_, keys, values), size = self.order.strides, 4 if self.order.values_first else 2
        steps = itertools.product(range(self.order.key_size // 16), range(4), range(2))
        held = sorted(
            ((16 * step + key) * keys + lower * values, 2 * step + key // 2, 2 * lower + key % 2)
            for step, key, lower in steps
        )
        return [held[i : i + size] for i in range(0, len(held), size)]


class DraftInputs(NamedTuple):
    """A thread's share of eight tokens. Past their sequence's end, its last token is repeated."""

    k: list[Array]  # Words.
    q: list[Array]
    v: list[list[Array]]  # For each token of the thread's pair, like beta.
    beta: list[Array]
    g: Array  # For the token of the thread's row, like k and q.

    @classmethod
    def load(
        cls, tokens: Tokens, lower_bound: float | None, tile: DraftTile, start: Index, end: Index
    ) -> "DraftInputs":
        (row, pair, column), (order, head, first) = _thread(), tile
        key_head, last = div(head, tokens.v.shape[1] // tokens.k.shape[1]), jnp.maximum(end - 1, 0)
        own, *two = (jnp.minimum(start + x, last) for x in (row, 2 * pair, 2 * pair + 1))
        k, q = (_words(ref, own, key_head, order.key_size) for ref in (tokens.k, tokens.q))
        v = [lanes.load_run(tokens.v, x, head, first + column, size=2) for x in two]
        beta = [load_float(tokens.beta, x, head) for x in two]
        return cls(k, q, v, beta, tokens.gates.read(lower_bound, own, head).value)


class Drafts(NamedTuple):
    """Eight tokens that have read the state."""

    keys: list[Array]
    log_decay: Array  # c, for the token of a thread's row.
    written: Block  # Eᵀ ∘ β, over the keys' norms.
    out: Block  # −Oᵀ, before the scale.

    @classmethod
    def solve(cls, inputs: DraftInputs, state: list[Block], *, normalize: bool) -> "Drafts":
        _, pair, _ = _thread()
        c, (reads, grams) = _running_sum(inputs.g), _read(state, inputs.k, inputs.q)
        y, effects, weights = [], [], []  # Of a thread's tokens: their keys', then their queries'.
        for side, i in itertools.product(range(2), range(2)):
            lane, norm = 4 * (2 * pair + i) + pair, jnp.ones_like(c)
            if normalize:
                norm = lax.rsqrt(lanes.shuffle(grams[side][2 * side + i], lane) + NORM_EPSILON)
            own_c = lanes.shuffle(c, lane)
            read = [-jnp.exp(own_c) * norm * x for x in reads[side][i::2]]
            y.append(read if side else list(map(jnp.add, inputs.v[i], read)))
            effects.append(grams[side][i] * jnp.exp(own_c - c) * norm)
            weights.append(inputs.beta[i] * norm)
        y = _substitute(y, effects, weights)
        places = list(itertools.product(range(2), range(2)))
        written = [y[i][lower] * weights[i] for lower, i in places]
        return cls(inputs.k, c, written, [y[2 + i][lower] for lower, i in places])

    def store_output(
        self, ref: Ref, tile: DraftTile, start: Index, end: Index, scale: float
    ) -> None:
        _, pair, column = _thread()
        for i in range(2):
            token, values = start + 2 * pair + i, [-scale * x for x in self.out[i::2]]
            place = token, tile.head, tile.column + column
            lanes.store_run(ref, *place, values=values, where=token < end)

    def advance(self, state: list[Block], done: Index, stop: Index) -> list[Block]:
        """From the state after `done` of the tokens to that after `stop`."""
        row, pair, _ = _thread()

        def c_at(token: Index) -> Array:
            return lanes.shuffle(self.log_decay, 4 * token + pair)

        def if_due(token: Array, x: Array) -> Array:
            return jnp.where((done <= token) & (token < stop), x, 0)

        last, tokens = c_at(stop - 1), (2 * pair, 2 * pair + 1)
        decay = jnp.exp(last - jnp.where(done > 0, c_at(done - 1), 0.0))
        decays = [jnp.exp(last - c_at(x)) for x in tokens]
        written = [if_due(tokens[i % 2], x * decays[i % 2]) for i, x in enumerate(self.written)]
        upper, lower = (lanes.pack_with_remainder(*written[i : i + 2]) for i in (0, 2))
        both_parts = upper[0], lower[0], upper[1], lower[1]
        return [
            lanes.multiply_add([decay * x for x in block], both_parts, [k, k])
            for block, k in zip(
                state, (lanes.transpose(if_due(row, x)) for x in self.keys), strict=True
            )
        ]


def _words(ref: Ref, token: Array, head: Index, size: int) -> list[Array]:
    _, pair, _ = _thread()
    runs = [lanes.load_run(ref, token, head, 4 * pair, size=4, skip=x) for x in range(0, size, 16)]
    return [lanes.pack(*run[i : i + 2]) for run in runs for i in (0, 2)]


def _read(state: list[Block], k: list[Array], q: list[Array]) -> tuple[list[Block], list[Block]]:
    """For K and for Q: their matmuls with Sᵀ, and with a block that has K above and Q below."""
    reads, grams = ([[jnp.zeros_like(state[0][0])] * 4] * 2 for _ in range(2))
    for at in range(0, len(state), 2):
        halves = (
            lanes.pack_with_remainder(*x[i : i + 2]) for x in state[at : at + 2] for i in (0, 2)
        )
        parts, stacked = list(zip(*halves, strict=True)), (k[at], q[at], k[at + 1], q[at + 1])
        for side, words in enumerate((k[at : at + 2], q[at : at + 2])):
            grams[side] = lanes.multiply_add(grams[side], stacked, words)
            for part in parts:
                reads[side] = lanes.multiply_add(reads[side], part, words)
    return reads, grams


def _substitute(
    y: list[list[Array]], effects: list[Array], weights: list[Array]
) -> list[list[Array]]:
    """Takes each token's error from the later keys' columns of Y, and from its own query's on."""
    row, pair, _ = _thread()
    for token in range(DRAFTS):
        holder, half = 4 * row + token // 2, token % 2
        errors = [lanes.shuffle(x * weights[half], holder) for x in y[half]]
        for index, effect in enumerate(effects):
            follows = 2 * pair + index % 2 + index // 2 > token
            effect = lanes.shuffle(effect, 4 * token + pair)
            pairs = zip(y[index], errors, strict=True)
            y[index] = [jnp.where(follows, x - effect * error, x) for x, error in pairs]
    return y


def _running_sum(g: Array) -> Array:
    """Over the rows of a block."""
    row, pair, _ = _thread()
    c = nan_if_growing(g, jnp.where(g < MIN_LOG_DECAY, MIN_LOG_DECAY, g))
    for distance in (1, 2, 4):
        c += jnp.where(row >= distance, lanes.shuffle(c, 4 * (row - distance) + pair), 0.0)
    return c
