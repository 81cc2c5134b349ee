"""The chunked gated delta rule in plain JAX; `pallas_kernels.delta_rule` has the formulas.

A loop takes one chunk at a time and does all of its work there, so that on a CPU the intermediates
stay in the cache.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2_jax._core.checks import sequences_in_row
from q7x2_jax._ops.common.sequences import Chunks, TokenWindow
from q7x2_jax._ops.delta_rule.xla_triangular import solve_unit_lower
from q7x2_jax._ops.gating.xla import l2_normalize

_LOWEST_GATE = -1e4  # exp() of it is 0, as of −inf, but it may be multiplied by 0.


def _step(
    state: Array, tokens: Sequence[Array], *, scale: float, normalize: bool, precision: Any
) -> tuple[Array, Array]:
    """The state after a chunk, and the chunk's output. Axis r counts a key head's value heads."""
    q, k, v, g, beta = (jnp.moveaxis(x, 1, 2) for x in tokens)
    (rows, key_heads, size, _), value_heads = k.shape, v.shape[1]
    state, v, g, beta = (
        x.reshape(rows, key_heads, value_heads // key_heads, *x.shape[2:])
        for x in (state, v, g, beta)
    )
    einsum = partial(jnp.einsum, precision=precision)
    if normalize:
        q, k = l2_normalize(q), l2_normalize(k)
    q *= scale

    # Each stretch of gates is summed by itself. A difference of running sums would lose the small
    # gates after a large one.
    g = jnp.where(g < _LOWEST_GATE, _LOWEST_GATE, g)
    lower = jnp.tri(size, dtype=jnp.float32)
    sums = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
    between = sums("bhrt,tij->bhrij", g, lower.T[:, :, None] * jnp.tril(lower, -1)[:, None, :])
    from_start = jnp.exp(sums("bhrt,it->bhri", g, lower))[..., None]
    weights = jnp.exp(between) * lower * beta[..., None, :]

    residual = v - from_start * einsum("bhik,bhrkv->bhriv", k, state)
    errors = solve_unit_lower(einsum("bhik,bhjk->bhij", k, k)[:, :, None] * weights, residual)
    scores = einsum("bhik,bhjk->bhij", q, k)[:, :, None] * weights
    out = from_start * einsum("bhik,bhrkv->bhriv", q, state)
    out += einsum("bhrij,bhrjv->bhriv", scores, errors)
    written = einsum("bhjk,bhrjv->bhrkv", k, weights[..., -1, :, None] * errors)
    state = from_start[..., -1:, :] * state + written
    state, out = (x.reshape(rows, value_heads, *x.shape[3:]) for x in (state, out))
    return state, jnp.moveaxis(out, 2, 1)


class _Walk:
    """Loops over a call's chunks. Rows run in parallel, or end to end if they are packed."""

    def __init__(
        self,
        inputs: Sequence[Array],
        offsets: Array | None,
        chunk: int,
        step: Any = _step,
        **options: Any,
    ) -> None:
        k, v = inputs[1:3]
        batch, length = v.shape[:2]
        count = sequences_in_row(offsets)
        self.rows = batch if offsets is None else 1
        self.state_shape = (batch, count, v.shape[2], k.shape[3], v.shape[3])
        self.inputs = [self.lay_out(x) for x in inputs]
        self.is_empty = count == 0 or any(x.size == 0 for x in inputs)
        if not self.is_empty:
            self.chunks = Chunks.of(offsets, length, min(chunk, length))
        precision = lax.Precision.HIGHEST if v.dtype == jnp.float32 else lax.Precision.HIGH
        self.step = partial(step, precision=precision, **options)

    def lay_out(self, x: Array) -> Array:
        """Reshapes tokens or states so that the first axis counts the rows that run in parallel."""
        return x if self.rows == x.shape[0] else x.reshape(1, x.shape[0] * x.shape[1], *x.shape[2:])

    def read(self, window: TokenWindow) -> list[Array]:
        return [window.read(x) for x in self.inputs]

    def state(self, states: Array | None, number: Any) -> Array:
        if states is None:
            return jnp.zeros((self.rows, *self.state_shape[2:]), jnp.float32)
        return self.lay_out(states)[:, number].astype(jnp.float32)

    def scan(
        self,
        visit: Callable[[Array, Array, Any], tuple[Array, Any]],
        given: Array | None,
        results: Any,
        *,
        keep_last: bool,
        reverse: bool = False,
    ) -> tuple[Any, Array | None]:
        """Runs `visit(index, state, results)` over the chunks, from each sequence's given state.

        Returns the results and, if asked, the state after each sequence's last step.
        """
        lasts = None
        if keep_last:  # An empty sequence keeps what it was given.
            lasts = jnp.zeros(self.state_shape, jnp.float32) if given is None else given
            lasts = self.lay_out(lasts.astype(jnp.float32))

        def body(done: Array, carry: Any) -> Any:
            state, results, lasts = carry
            index = self.chunks.steps - 1 - done if reverse else done
            number = self.chunks.numbers[index]
            if self.chunks.is_packed:
                restarts = self.chunks.is_edge(index, last=reverse)
                state = jnp.where(restarts, self.state(given, number), state)
            state, results = visit(index, state, results)
            return state, results, None if lasts is None else lasts.at[:, number].set(state)

        if not self.is_empty:
            carry = self.state(given, 0), results, lasts if self.chunks.is_packed else None
            state, results, written = lax.fori_loop(0, self.chunks.steps, body, carry)
            lasts = state if keep_last and written is None else written
        return results, None if lasts is None else lasts.reshape(self.state_shape)


def forward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None,
    offsets: Array | None,
    *,
    final_state: bool,
    **options: Any,
) -> tuple[Array, Array | None]:
    walk = _Walk((q, k, v, g, beta), offsets, **options)

    def advance(index: Array, state: Array, out: Array) -> tuple[Array, Array]:
        window = walk.chunks.window(index)
        state, values = walk.step(state, walk.read(window))
        return state, window.write(out, values)

    out, final = walk.scan(advance, state, walk.lay_out(jnp.zeros_like(v)), keep_last=final_state)
    return out.reshape(v.shape), final


def backward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None,
    offsets: Array | None,
    d_out: Array,
    d_final: Array | None,
    *,
    final_state: bool,
    **options: Any,
) -> tuple[Array | None, ...]:
    inputs = q, k, v, g, beta
    walk = _Walk(inputs, offsets, **options)

    def record(index: Array, state: Array, states: Array) -> tuple[Array, Array]:
        following, _ = walk.step(state, walk.read(walk.chunks.window(index)))
        return following, states.at[walk.chunks.slot(index)].set(state)

    def retreat(index: Array, d_state: Array, gradients: Any) -> tuple[Array, Any]:
        chunks, window = walk.chunks, walk.chunks.window(index)
        first = walk.state(state, chunks.numbers[index])
        entering = jnp.where(chunks.slot(index) == 0, first, states[chunks.slot(index)])
        _, pull_back = jax.vjp(walk.step, entering, walk.read(window))
        d_state, parts = pull_back((d_state, window.read(walk.lay_out(d_out))))
        return d_state, list(map(window.write, gradients, parts))

    slots = 0 if walk.is_empty else walk.chunks.slots
    states = jnp.zeros((slots, walk.rows, *walk.state_shape[2:]), jnp.float32)
    states, _ = walk.scan(record, state, states, keep_last=False)
    gradients = [jnp.zeros_like(x) for x in walk.inputs]
    gradients, d_state = walk.scan(
        retreat, d_final, gradients, keep_last=state is not None, reverse=True
    )
    return (
        *(dx.reshape(x.shape) for dx, x in zip(gradients, inputs, strict=True)),
        None if state is None or d_state is None else d_state.astype(state.dtype),
    )
