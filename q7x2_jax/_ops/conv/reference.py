"""The causal depthwise convolution, one token at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from q7x2_jax._core.checks import check_segments_alone
from q7x2_jax._ops.common.reference import scan_in_pool, scan_segments, scan_sequences


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    cu_seqlens: Array | None = None,
    segment_ids: Array | None = None,
    activation: str | None = "silu",
    state_indices: Array | None = None,
    start_indices: Array | None = None,
    snapshot_at: Array | None = None,
    snapshot_indices: Array | None = None,
) -> tuple[Array, Array | None]:
    """`y[t] = activation(bias + Σ_w weight[:, w] · x[t − (W−1) + w])`."""
    walk = _walk(x, weight, bias, activation)
    if segment_ids is not None:
        check_segments_alone(segment_ids, cu_seqlens, initial_state, output_final_state)
        return scan_segments(*walk, segment_ids).astype(x.dtype), None
    if state_indices is not None:
        assert initial_state is not None
        indices = state_indices, start_indices, snapshot_at, snapshot_indices
        y, pool = scan_in_pool(*walk[:2], initial_state, cu_seqlens, *indices)
        return y.astype(x.dtype), pool
    y, state = scan_sequences(*walk, initial_state, cu_seqlens)
    return y.astype(x.dtype), state.astype(x.dtype) if output_final_state else None


def causal_conv1d_update(
    x: Array, state: Array, weight: Array, bias: Array | None = None, **arguments: Any
) -> tuple[Array, Array | None]:
    """`causal_conv1d` from a state, or from the slots of a pool."""
    return causal_conv1d(x, weight, bias, initial_state=state, output_final_state=True, **arguments)


def _walk(
    x: Array, weight: Array, bias: Array | None, activation: str | None
) -> tuple[Any, list[Array], tuple[int, ...]]:
    """The step, the tokens and the state's shape."""

    def step(past: Array, token: Any) -> tuple[Array, Array]:
        window = jnp.concatenate([past, token[0][None]])
        y = jnp.sum(window * weight.T, axis=0) + (0 if bias is None else bias)
        return window[1:], y if activation is None else jax.nn.silu(y)

    return step, [x], (weight.shape[1] - 1, x.shape[2])
