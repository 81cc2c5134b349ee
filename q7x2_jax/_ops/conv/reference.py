"""The causal depthwise convolution, one token at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.slots import SlotIndices
from q7x2_jax._core.checks import check_segments_alone, check_tree_alone
from q7x2_jax._ops.common.pool import PoolUse, lengths_of, pool_arguments
from q7x2_jax._ops.common.reference import scan_in_pool, scan_sequences


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    cu_seqlens: Array | None = None,
    parents: Array | None = None,
    segment_ids: Array | None = None,
    activation: str | None = "silu",
    state_indices: Array | None = None,
    start_indices: Array | None = None,
    snapshot_at: Array | None = None,
    snapshot_indices: Array | None = None,
    state_layout: str = "wc",
    num_drafts: int = 0,
) -> tuple[Array, Array | None]:
    """`y[t] = activation(bias + Σ_w weight[:, w] · x[t − (W−1) + w])`."""

    def step(past: Array, token: Any) -> tuple[Array, Array]:
        window = jnp.concatenate([past, token[0][None]])
        y = jnp.sum(window * weight.T, axis=0) + (0 if bias is None else bias)
        return window[1:], y if activation is None else jax.nn.silu(y)

    tokens, shape = [x], (weight.shape[1] - 1, x.shape[2])
    check_segments_alone(segment_ids, cu_seqlens, state_indices=state_indices)
    check_tree_alone(parents, cu_seqlens, state_indices=state_indices)
    state = _turned(initial_state, state_layout)
    if state_indices is not None:
        memory = state.shape[1] - num_drafts
        indices = state_indices, start_indices, snapshot_at, snapshot_indices
        y, states = scan_in_pool(step, tokens, state[:, :memory], cu_seqlens, *indices)
        return y.astype(x.dtype), _turned(state.at[:, :memory].set(states), state_layout)
    y, state = scan_sequences(step, tokens, shape, state, cu_seqlens, parents, segment_ids)
    state = _turned(state.astype(x.dtype), state_layout)
    return y.astype(x.dtype), state if output_final_state else None


def causal_conv1d_update(
    x: Array,
    state: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    num_accepted_tokens: Array | None = None,
    **arguments: Any,
) -> tuple[Array, Array | None]:
    """`causal_conv1d` from a state, or from the slots of a pool."""
    if num_accepted_tokens is not None:
        return _speculate(x, state, weight, bias, num_accepted_tokens, **arguments)
    return causal_conv1d(x, weight, bias, initial_state=state, output_final_state=True, **arguments)


def _speculate(
    x: Array,
    pool: Array,
    weight: Array,
    bias: Array | None,
    accepted: Array,
    *,
    state_indices: Array,
    cu_seqlens: Array | None = None,
    state_layout: str = "wc",
    num_drafts: int = 0,
    **options: Any,
) -> tuple[Array, Array]:
    """A slot holds a state for each token of a step, and each overlaps the next by all but one."""
    pool, depth, memory = _turned(pool, state_layout), num_drafts + 1, weight.shape[1] - 1
    states = jnp.stack([pool[:, t : t + memory] for t in range(depth)], axis=1)
    offsets, slots, accepted = pool_arguments(len(x), cu_seqlens, state_indices, accepted)
    lengths = lengths_of(offsets, *x.shape[:2])
    use = PoolUse.of(SlotIndices(slots), lengths, len(pool))
    use = use.with_drafts(accepted, lengths, num_drafts, len(pool))
    firsts = jnp.where(use.targets < len(pool), use.targets, -1).reshape(-1, 1) * depth
    y, written = causal_conv1d(
        *(x, weight, bias),
        initial_state=states.reshape(len(pool) * depth, *states.shape[2:]),
        cu_seqlens=cu_seqlens,
        state_indices=firsts + jnp.arange(depth),
        start_indices=firsts[:, 0] + accepted.ravel().clip(1, depth) - 1,
        **options,
    )
    states = jnp.asarray(written).reshape(states.shape)
    pool = jnp.concatenate([states[:, 0, :-1], states[:, :, -1]], axis=1)
    return use.blank(y, offsets), _turned(pool, state_layout)


def _turned(state: Array | None, layout: str) -> Any:
    return state if state is None else jnp.asarray(state.mT if layout == "cw" else state)
