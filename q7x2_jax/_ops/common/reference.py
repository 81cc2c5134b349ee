"""What the definitions share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.slots import SlotIndices
from q7x2_jax._core.checks import parents_by_row
from q7x2_jax._core.refusals import refused_by_parents
from q7x2_jax._ops.common.pool import PoolUse, pool_arguments, read_slots, write_slots


def wide_dtype(x: Array) -> Any:
    """The dtype in which sums over `x` are kept."""
    return jnp.promote_types(x.dtype, jnp.float32)


def l2_normalize(x: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def nan_factor(refused: Array, x: Array) -> Array:
    """Returns a factor that makes `x` and its gradient NaN where `refused`, and is 1 elsewhere."""
    factor = jnp.where(refused, jnp.nan, 1).astype(x.dtype)
    return factor.reshape(factor.shape + (1,) * (x.ndim - factor.ndim))


class _Membership(NamedTuple):
    """Which sequence each `[B, T]` token is in. Padding is in one more, after the real ones."""

    offsets: Array  # All 0 in a bad row.
    is_bad: Array  # `[B]`: the rows whose offsets have no meaning.
    number: Array
    lineage: Array | None  # `[B, N + 1, N + 1]`: whether sequence j is sequence i or follows it.

    @classmethod
    def of(
        cls, cu_seqlens: Array | None, batch: int, length: int, parents: Array | None = None
    ) -> "_Membership":
        offsets = jnp.array([0, length]) if cu_seqlens is None else jnp.asarray(cu_seqlens)
        offsets, lineage = jnp.broadcast_to(offsets, (batch, offsets.shape[-1])), None
        is_bad = jnp.any(offsets != jnp.sort(offsets.clip(0, length), axis=1), axis=1)
        if parents is not None:
            parents = parents_by_row(batch, jnp.asarray(parents))
            is_bad, lineage = is_bad | refused_by_parents(parents), jax.vmap(_lineage)(parents)
        offsets = jnp.where(is_bad[:, None], 0, offsets)
        number = jnp.sum(offsets[:, None, :] <= jnp.arange(length)[:, None], axis=-1) - 1
        return cls(offsets, is_bad, jnp.where(number < 0, offsets.shape[1] - 1, number), lineage)

    @property
    def sequences(self) -> int:
        return self.offsets.shape[1] - 1

    def screened(self, x: Array) -> Array:
        """`x` with 0 for padding, and with NaN in the bad rows and in their gradient."""
        counts = (self.number < self.sequences) | self.is_bad[:, None]
        return _without_padding(x * nan_factor(self.is_bad, x), counts)


def _lineage(parents: Array) -> Array:
    def add(found: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        n, parent = pair
        return found.at[:, n].set(found[:, n] | (found[:, parent] & (parent >= 0))), None

    itself = jnp.eye(len(parents) + 1, dtype=bool)
    return lax.scan(add, itself, (jnp.arange(len(parents)), parents))[0]


def _and_padding(x: Array) -> Array:
    """`[B, N, ...]` with zeros for the sequence that padding is in."""
    return jnp.concatenate([x, jnp.zeros_like(x, shape=(len(x), 1, *x.shape[2:]))], axis=1)


def _without_padding(x: Array, real: Array) -> Array:
    """`x` with 0 for the tokens of padding, whatever they held."""
    return jnp.where(real.reshape(real.shape + (1,) * (x.ndim - 2)), x, 0)


def scan_sequences(
    step: Callable[[Array, Any], tuple[Array, Array]],
    tokens: Sequence[Array],
    state_shape: tuple[int, ...],
    initial_state: Array | None,
    cu_seqlens: Array | None,
    parents: Array | None,
    segment_ids: Array | None,
) -> tuple[Array, Array]:
    """Runs `step(state, token)` along each sequence, for the outputs and the last states.

    In a tree, a sequence's descendants take on each state that it reaches.
    """
    if segment_ids is not None:
        return _scan_segments(step, tokens, state_shape, initial_state, segment_ids)
    (batch, length), wide = tokens[0].shape[:2], wide_dtype(tokens[0])
    rows = _Membership.of(cu_seqlens, batch, length, parents)
    shape = batch, rows.sequences, *state_shape
    states = jnp.zeros(shape, wide) if initial_state is None else initial_state.reshape(shape)

    def run_row(states: Array, numbered: Any, lineage: Array | None) -> tuple[Array, Array]:
        def advance(states: Array, numbered: tuple[Array, Any]) -> tuple[Array, Array]:
            state, out = step(states[numbered[0]], numbered[1])
            if lineage is None:
                return states.at[numbered[0]].set(state), out
            heirs = jnp.expand_dims(lineage[numbered[0]], range(1, states.ndim))
            return jnp.where(heirs, state, states), out

        roots = slice(None) if lineage is None else lineage.argmax(axis=0)
        return lax.scan(advance, states[roots], numbered)

    numbered = rows.number, [rows.screened(x).astype(wide) for x in tokens]
    states, out = jax.vmap(run_row)(_and_padding(states.astype(wide)), numbered, rows.lineage)
    states = states[:, : rows.sequences] * nan_factor(rows.is_bad, states)
    return rows.screened(out), states.reshape(batch * rows.sequences, *state_shape)


def scan_in_pool(
    step: Callable[[Array, Any], tuple[Array, Array]],
    tokens: Sequence[Array],
    pool: Array,
    cu_seqlens: Array | None,
    *indices: Array | None,
) -> tuple[Array, Array]:
    """The same from and to a pool's slots, for the outputs and the pool."""
    (batch, length), wide, pool = tokens[0].shape[:2], wide_dtype(tokens[0]), jnp.asarray(pool)
    rows = _Membership.of(cu_seqlens, batch, length)
    _, *indices = pool_arguments(batch, rows.offsets, *indices)  # type: ignore[assignment]
    use = PoolUse.of(SlotIndices(*indices), jnp.diff(rows.offsets), len(pool))

    def run_row(states: Array, after: Array, starts: Array, numbers: Array, tokens: Any) -> Any:
        """`kept` has a state for each slot that each sequence writes."""

        def advance(carry: Any, placed: Any) -> Any:
            (states, kept), (position, number, token) = carry, placed
            state, out = step(states[number], token)
            is_due = after[number] == position + 1 - starts[number]
            due = jnp.where(jnp.expand_dims(is_due, range(1, kept.ndim - 1)), state, kept[number])
            return (states.at[number].set(state), kept.at[number].set(due)), out

        kept = jnp.repeat(states[:, None], after.shape[1], axis=1)
        (_, kept), out = lax.scan(advance, (states, kept), (jnp.arange(length), numbers, tokens))
        return kept[:-1], out

    kept, out = jax.vmap(run_row)(
        _and_padding(read_slots(pool, use.sources).astype(wide)),
        *(_and_padding(use.after), rows.offsets, rows.number),
        [rows.screened(x).astype(wide) for x in tokens],
    )
    targets = jnp.where(rows.is_bad[:, None, None], len(pool), use.targets)
    return rows.screened(use.blank(out, rows.offsets)), write_slots(pool, targets, kept)


def _scan_segments(
    step: Callable[[Array, Any], tuple[Array, Array]],
    tokens: Sequence[Array],
    state_shape: tuple[int, ...],
    initial_state: Array | None,
    segment_ids: Array,
) -> tuple[Array, Array]:
    """The same along each row, whose later sequences start from 0 where the id changes."""
    wide, real, shape = wide_dtype(tokens[0]), segment_ids != 0, (len(segment_ids), *state_shape)

    def advance(state: Array, flagged: tuple[Array, Array, Any]) -> tuple[Array, Array]:
        restarts, is_real, token = flagged
        following, out = step(jnp.where(restarts, 0, state), token)
        return jnp.where(is_real, following, state), out

    restarts = (segment_ids != jnp.roll(segment_ids, 1, axis=1)) & (real.cumsum(axis=1) > 1)
    tokens = [_without_padding(x, real).astype(wide) for x in tokens]
    states = jnp.zeros(shape, wide) if initial_state is None else initial_state.astype(wide)
    states, out = jax.vmap(partial(lax.scan, advance))(states, (restarts, real, tokens))
    return _without_padding(out, real), states
