"""The causal convolution in plain JAX: a sum of shifted copies, which XLA fuses into one loop."""

from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.slots import SlotIndices
from q7x2_jax._ops.common.pool import PoolUse, lengths_of, read_slots
from q7x2_jax._ops.common.sequences import sequence_numbers
from q7x2_jax._ops.common.tree import Ancestry


def forward(
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array | None,
    offsets: Array | None,
    parents: Array | None = None,
    *,
    activation: str | None,
    parts: tuple[int, ...],
    final_state: bool,
) -> tuple[Array | None, ...]:
    taps = weight.astype(jnp.float32).T
    wide_state = None if state is None else state.astype(jnp.float32)
    real = None
    if offsets is None:
        y, final = _whole_rows(x.astype(jnp.float32), taps, wide_state)
    else:
        y, final, real = _packed(x.astype(jnp.float32), taps, wide_state, offsets, parents)
    if bias is not None:
        y += bias.astype(jnp.float32)
    if activation is not None:
        y = jax.nn.silu(y)
    if real is not None:
        y = jnp.where(real, y, 0.0)
    outputs = jnp.split(y.astype(x.dtype), list(accumulate(parts[:-1])), axis=2)
    return *outputs, final.astype(x.dtype) if final_state else None


def forward_in_pool(
    x: Array,
    weight: Array,
    bias: Array | None,
    pool: Array,
    offsets: Array | None,
    indices: SlotIndices,
    accepted: Array | None = None,
    *,
    first: int = 0,
    channels_first: bool = False,
    **options: Any,
) -> tuple[Array, ...]:
    """Takes the arguments of the kernel's `forward_in_pool`."""
    pool = pool.mT if channels_first else pool
    (batch, length, channels), memory = x.shape, weight.shape[1] - 1
    lengths = lengths_of(offsets, batch, length)
    use = PoolUse.of(indices, lengths, len(pool))
    own = slice(first, first + channels // pool.shape[2]) if pool.ndim == 4 else slice(None)
    slots = read_slots(pool, use.sources)[..., own]
    rows = slots.reshape(*slots.shape[:3], channels)
    states, columns = rows[:, :, :memory], memory
    if accepted is not None:
        columns = pool.shape[1]
        use = use.with_drafts(accepted, lengths, columns - memory, len(pool))
        places = accepted[..., None] - 1 + jnp.arange(memory)
        states = jnp.take_along_axis(rows, places[..., None], 2, mode="clip")
    *outputs, _ = forward(x, weight, bias, states, offsets, final_state=False, **options)
    if pool.size and use.targets.size:
        # What a slot gets is a window on the sequence's first state and its tokens.
        places = use.after[..., None] - memory + jnp.arange(columns)
        starts = 0 if offsets is None else offsets[:, :-1, None, None]
        old = jnp.take_along_axis(states[:, :, None], places[..., None] + memory, 3, mode="clip")
        new = x.at[jnp.arange(batch)[:, None, None, None], starts + places] if length else None
        windows = (
            old if new is None else jnp.where(places[..., None] < 0, old, new.get(mode="clip"))
        )
        if accepted is not None:
            has_token = (places < lengths[..., None, None])[..., None]
            windows = jnp.where(has_token, windows, rows[:, :, None])
        windows = windows.reshape(*use.targets.shape, columns, *slots.shape[3:]).astype(pool.dtype)
        pool = pool.at[use.targets, :columns, ..., own].set(windows, mode="drop")
    blanked = (use.blank(y, offsets) for y in outputs if y is not None)
    return *blanked, pool.mT if channels_first else pool


def _whole_rows(x: Array, taps: Array, state: Array | None) -> tuple[Array, Array]:
    batch, length, channels = x.shape
    past = jnp.zeros((batch, len(taps) - 1, channels), x.dtype) if state is None else state[:, 0]
    x = jnp.concatenate([past, x], axis=1)
    y = sum(x[:, w : w + length] * tap for w, tap in enumerate(taps))
    return jnp.asarray(y), x[:, None, length:]


def _packed(
    x: Array, taps: Array, state: Array | None, offsets: Array, parents: Array | None
) -> tuple[Array, Array, Array]:
    """The sums, the final states, and which tokens are not padding."""
    (batch, length, channels), memory = x.shape, len(taps) - 1
    number = sequence_numbers(offsets, length)
    real = ((number >= 0) & (number < offsets.shape[1] - 1))[..., None]
    x = jnp.pad(jnp.where(real, x, 0.0), ((0, 0), (memory, 0), (0, 0)))
    earlier = jnp.pad(number, ((0, 0), (memory, 0)), constant_values=-1)
    y = jnp.zeros((batch, length, channels), x.dtype)
    for w, tap in enumerate(taps):
        same = (earlier[:, w : w + length] == number)[..., None]
        y += jnp.where(same, x[:, w : w + length], 0.0) * tap

    # The states meet only each sequence's first and last few tokens: [B, N, W − 1].
    rows, steps = jnp.arange(batch)[:, None, None], jnp.arange(memory)
    start, end = offsets[:, :-1, None], offsets[:, 1:, None]
    from_x = (end - memory + steps >= start)[..., None]
    own = jnp.where(from_x, x[rows, end + steps], 0.0)

    def final_states(state: Array | None) -> Array:
        if state is None or not state.size:
            return own
        kept = jnp.minimum(end - start + steps, memory - 1)[..., None]
        return jnp.where(from_x, own, jnp.take_along_axis(state, kept, axis=2, mode="clip"))

    if parents is not None:
        tree, given = Ancestry.of(offsets, parents), state
        for _ in range(memory):  # Each round reaches at least one token further back.
            state = tree.entering(given, final_states(state))
    if state is not None and state.size:
        reached = (start + steps < end)[..., None]
        carried = jnp.stack(
            [jnp.sum(state[:, :, i:] * taps[: memory - i], axis=2) for i in range(memory)], 2
        )
        if length:
            y = y.at[rows, start + steps].add(jnp.where(reached, carried, 0.0), mode="drop")
    return y, final_states(state), real
