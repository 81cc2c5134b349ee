"""The gated delta rule, one token at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from q7x2_jax._core.checks import check_choice, check_segments_alone, check_tree_alone
from q7x2_jax._ops.common.reference import l2_normalize, scan_in_pool, scan_sequences


def recurrent_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    *,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    cu_seqlens: Array | None = None,
    parents: Array | None = None,
    segment_ids: Array | None = None,
    normalize_qk: bool = False,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    state_layout: str = "kv",
    state_indices: Array | None = None,
    start_indices: Array | None = None,
    snapshot_at: Array | None = None,
    snapshot_indices: Array | None = None,
) -> tuple[Array, Array | None]:
    """`S ← diag(exp(g))·S;  S ← S + k ⊗ beta·(v − Sᵀk);  o = scale·Sᵀq`."""
    check_choice("state_layout", state_layout, ("kv", "vk"))
    (heads, value_size), key_size = v.shape[2:], k.shape[3]

    def as_kv(state: Array) -> Array:
        return state.mT if state_layout == "vk" else state

    def step(state: Array, token: Any) -> tuple[Array, Array]:
        q, k, v, g, beta = token
        if normalize_qk:
            q, k = l2_normalize(q), l2_normalize(k)
        q, k = (jnp.repeat(x, heads // len(x), axis=0)[:, :, None] for x in (q, k))
        g = (g if dt_bias is None else g + dt_bias).reshape(heads, -1, 1)
        if a_log is not None:
            g = _activate(g, jnp.exp(a_log.astype(g.dtype))[:, None, None], lower_bound)
        state = jnp.exp(g) * as_kv(state)
        error = v - jnp.sum(k * state, axis=1)
        state += k * (beta[:, None] * error)[:, None, :]
        out = (key_size**-0.5 if scale is None else scale) * jnp.sum(q * state, axis=1)
        return as_kv(state), out

    tokens = q, k, v, g, beta
    shape = (heads, value_size, key_size) if state_layout == "vk" else (heads, key_size, value_size)
    check_segments_alone(segment_ids, cu_seqlens, state_indices=state_indices)
    check_tree_alone(parents, cu_seqlens, state_indices=state_indices)
    if state_indices is not None:
        assert initial_state is not None
        indices = state_indices, start_indices, snapshot_at, snapshot_indices
        out, pool = scan_in_pool(step, tokens, initial_state, cu_seqlens, *indices)
        return out.astype(v.dtype), pool
    out, last = scan_sequences(step, tokens, shape, initial_state, cu_seqlens, parents, segment_ids)
    return out.astype(v.dtype), last if output_final_state else None


def chunk_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    *,
    chunk_size: int = 64,
    batch_invariant: bool = False,
    **arguments: Any,
) -> tuple[Array, Array | None]:
    """The same function as `recurrent_gated_delta_rule`: these two options have no effect."""
    return recurrent_gated_delta_rule(q, k, v, **arguments)


def _activate(x: Array, rate: Array, lower_bound: float | None) -> Array:
    if lower_bound is None:
        return -rate * jax.nn.softplus(x)
    return lower_bound * jax.nn.sigmoid(rate * x)
