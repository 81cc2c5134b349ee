"""The chunked gated delta rule in plain JAX; `pallas_kernels.delta_rule` has the formulas.

A loop takes one chunk at a time and does all of its work there, so that on a CPU the intermediates
stay in the cache. The loop's bounds are data: padding and empty sequences cost no products.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.delta_rule.settings import NORM_EPSILON
from q7x2_jax._xla.sequences import Window, flat_bounds
from q7x2_jax._xla.triangular import solve_unit_lower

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
        q, k = (x * lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + NORM_EPSILON) for x in (q, k))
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
    """A call's sequences and chunks. Rows go side by side, or end to end if they are packed."""

    def __init__(
        self,
        inputs: Sequence[Array],
        offsets: Array | None,
        chunk: int,
        step: Any = _step,
        **options: Any,
    ) -> None:
        k, v = inputs[1:3]
        self.batch, self.length = v.shape[:2]
        self.rows, self.count = self.batch, 1
        self.starts, self.ends = jnp.zeros(1, jnp.int32), jnp.full(1, self.length, jnp.int32)
        if offsets is not None:
            self.starts, self.ends = flat_bounds(offsets, self.length)
            self.rows, self.count = 1, offsets.shape[1] - 1
        self.inputs = [self.lay_out(x) for x in inputs]
        self.tokens = self.inputs[0].shape[1]
        self.size = min(chunk, self.length)
        self.state_shape = (v.shape[2], k.shape[3], v.shape[3])
        exact = v.dtype == jnp.float32
        self.step = partial(
            step, precision=lax.Precision.HIGHEST if exact else lax.Precision.HIGH, **options
        )

    def lay_out(self, x: Array) -> Array:
        """An array of tokens or of states, with the rows that are walked side by side first."""
        return x if self.rows == x.shape[0] else x.reshape(1, x.shape[0] * x.shape[1], *x.shape[2:])

    def state(self, states: Array | None, number: Array) -> Array:
        if states is None:
            return jnp.zeros((self.rows, *self.state_shape), jnp.float32)
        return self.lay_out(states)[:, number].astype(jnp.float32)

    def blank_states(self, dtype: Any) -> Array:
        return self.lay_out(jnp.zeros((self.batch, self.count, *self.state_shape), dtype))

    def window(self, number: Array, index: Array) -> Window:
        start = self.starts[number] + index * self.size
        return Window.over(start, self.ends[number], self.size, self.tokens)

    def read(self, window: Window) -> list[Array]:
        return [window.read(x) for x in self.inputs]

    def chunks(self, number: Array) -> Array:
        return (self.ends[number] - self.starts[number] + self.size - 1) // self.size

    @property
    def is_empty(self) -> bool:
        return self.count == 0 or any(x.size == 0 for x in self.inputs)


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
    out = walk.lay_out(jnp.zeros_like(v))
    final = walk.blank_states(jnp.float32) if final_state else None

    def sequence(number: Array, results: tuple[Array, Any]) -> tuple[Array, Any]:
        def chunk(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            window = walk.window(number, index)
            state, values = walk.step(carry[0], walk.read(window))
            return state, window.write(carry[1], values)

        out, final = results
        last, out = lax.fori_loop(0, walk.chunks(number), chunk, (walk.state(state, number), out))
        return out, None if final is None else final.at[:, number].set(last)

    if not walk.is_empty:
        out, final = lax.fori_loop(0, walk.starts.size, sequence, (out, final))
    elif final is not None and state is not None:
        final = state.astype(jnp.float32)
    shape = (walk.batch, walk.count, *walk.state_shape)
    return out.reshape(v.shape), None if final is None else final.reshape(shape)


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
    gradients = [jnp.zeros_like(x) for x in walk.inputs]
    d_initial = None if state is None else walk.blank_states(state.dtype)

    def sequence(number: Array, results: tuple[Any, ...]) -> tuple[Any, ...]:
        gradients, d_initial, states = results
        chunks = walk.chunks(number)

        def record(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            state, _ = walk.step(carry[0], walk.read(walk.window(number, index)))
            return state, carry[1].at[index + 1].set(state)

        def retreat(done: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            index = chunks - 1 - done
            window = walk.window(number, index)
            _, pull_back = jax.vjp(walk.step, states[index], walk.read(window))
            d_state, parts = pull_back((carry[0], window.read(walk.lay_out(d_out))))
            return d_state, list(map(window.write, carry[1], parts))

        first = walk.state(state, number)
        _, states = lax.fori_loop(0, chunks - 1, record, (first, states.at[0].set(first)))
        d_state, gradients = lax.fori_loop(
            0, chunks, retreat, (walk.state(d_final, number), gradients)
        )
        if d_initial is not None:
            d_initial = d_initial.at[:, number].set(d_state.astype(d_initial.dtype))
        return gradients, d_initial, states

    if not walk.is_empty:
        states = jnp.zeros(
            (-(-walk.length // walk.size), walk.rows, *walk.state_shape), jnp.float32
        )
        gradients, d_initial, _ = lax.fori_loop(
            0, walk.starts.size, sequence, (gradients, d_initial, states)
        )
    elif d_initial is not None and d_final is not None:
        d_initial = d_final.astype(d_initial.dtype)
    return tuple(
        None if x is None or dx is None else dx.reshape(x.shape)
        for dx, x in zip((*gradients, d_initial), (*inputs, state), strict=True)
    )
