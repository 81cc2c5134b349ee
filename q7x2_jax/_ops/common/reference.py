"""What the definitions share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def wide_dtype(x: Array) -> Any:
    """The dtype in which sums over `x` are kept."""
    return jnp.promote_types(x.dtype, jnp.float32)


def l2_normalize(x: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def nan_factor(refused: Array, x: Array) -> Array:
    """Returns a factor that makes `x` and its gradient NaN where `refused`, and is 1 elsewhere."""
    factor = jnp.where(refused, jnp.nan, 1).astype(x.dtype)
    return factor.reshape(factor.shape + (1,) * (x.ndim - factor.ndim))


def _membership(
    cu_seqlens: Array | None, batch: int, length: int
) -> tuple[Array, Array, Array, int]:
    """Each token's sequence, whether it is in one, the rows with bad offsets, and their count N."""
    offsets = jnp.array([0, length]) if cu_seqlens is None else jnp.asarray(cu_seqlens)
    offsets = jnp.broadcast_to(offsets, (batch, offsets.shape[-1]))
    count = offsets.shape[1] - 1
    is_bad = jnp.any(offsets != jnp.sort(offsets.clip(0, length), axis=1), axis=1)
    number = jnp.sum(offsets[:, None, :] <= jnp.arange(length)[:, None], axis=-1) - 1
    real = (number >= 0) & (number < count) & ~is_bad[:, None]
    return jnp.where(real, number, count), real, is_bad, count


def _without_padding(x: Array, real: Array) -> Array:
    """`x` with 0 for the tokens of padding, whatever they held."""
    return jnp.where(real.reshape(real.shape + (1,) * (x.ndim - 2)), x, 0)


def scan_sequences(
    step: Callable[[Array, Any], tuple[Array, Array]],
    tokens: Sequence[Array],
    state_shape: tuple[int, ...],
    initial_state: Array | None,
    cu_seqlens: Array | None,
    state_indices: Array | None = None,
) -> tuple[Array, Array]:
    """Runs `step(state, token)` along each sequence, for the outputs and the states or pool."""
    (batch, length), wide = tokens[0].shape[:2], wide_dtype(tokens[0])
    number, real, bad_rows, count = _membership(cu_seqlens, batch, length)
    refused = jnp.broadcast_to(bad_rows[:, None], real.shape)

    def of_tokens(flags: Array) -> Array:
        padded = jnp.pad(flags.reshape(batch, count), ((0, 0), (0, 1)))
        return jnp.take_along_axis(padded, number, axis=1)

    states = jnp.zeros((batch * count, *state_shape), wide)
    if state_indices is not None:
        pool, named = jnp.asarray(initial_state), jnp.asarray(state_indices) >= 0
        is_alone = jnp.sum(state_indices[:, None] == state_indices, axis=1) == 1
        usable = named & is_alone & (state_indices < len(pool))
        slots = jnp.where(usable, state_indices, len(pool))
        real, refused = real & of_tokens(usable), refused | of_tokens(named & ~usable)
        states = pool.at[slots].get(mode="fill", fill_value=0).astype(wide)
    elif initial_state is not None:
        states = initial_state.astype(wide)

    def advance(states: Array, numbered: tuple[Array, Any]) -> tuple[Array, Array]:
        state, out = step(states[numbered[0]], numbered[1])
        return states.at[numbered[0]].set(state), out

    # Padding runs as zeros, on a state of its own.
    spare = jnp.zeros((batch, 1, *state_shape), wide)
    states = jnp.concatenate([states.reshape(batch, count, *state_shape), spare], axis=1)
    tokens = [_without_padding(x * nan_factor(refused, x), real | refused) for x in tokens]
    tokens = [x.astype(wide) for x in tokens]
    states, out = jax.vmap(partial(lax.scan, advance))(states, (number, tokens))
    if state_indices is None:
        states *= nan_factor(bad_rows, states)
    states = states[:, :count].reshape(batch * count, *state_shape)
    if state_indices is not None:
        states = pool.at[slots].set(states.astype(pool.dtype), mode="drop")
    return _without_padding(out, real | refused), states


def scan_segments(
    step: Callable[[Array, Any], tuple[Array, Array]],
    tokens: Sequence[Array],
    state_shape: tuple[int, ...],
    segment_ids: Array,
) -> Array:
    """Runs `step(state, token)` along each row, from a zero state wherever the id changes."""
    wide, real = wide_dtype(tokens[0]), segment_ids != 0

    def advance(state: Array, flagged: tuple[Array, Any]) -> tuple[Array, Array]:
        return step(jnp.where(flagged[0], 0, state), flagged[1])

    starts = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    tokens = [_without_padding(x, real).astype(wide) for x in tokens]
    states = jnp.zeros((len(segment_ids), *state_shape), wide)
    return _without_padding(jax.vmap(partial(lax.scan, advance))(states, (starts, tokens))[1], real)
