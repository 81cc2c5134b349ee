"""The gated delta rule, one token at a time."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from q7x2_jax._core.checks import check_segments_alone
from q7x2_jax._ops.common.reference import l2_normalize, scan_segments, scan_sequences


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
    segment_ids: Array | None = None,
    normalize_qk: bool = False,
    state_indices: Array | None = None,
) -> tuple[Array, Array | None]:
    """`S ← exp(g)·S;  S ← S + k ⊗ beta·(v − Sᵀk);  o = scale·Sᵀq`."""
    (heads, value_size), key_size = v.shape[2:], k.shape[3]

    def step(state: Array, token: Any) -> tuple[Array, Array]:
        q, k, v, g, beta = token
        if normalize_qk:
            q, k = l2_normalize(q), l2_normalize(k)
        q, k = (jnp.repeat(x, heads // len(x), axis=0)[:, :, None] for x in (q, k))
        state = jnp.exp(g)[:, None, None] * state
        error = v - jnp.sum(k * state, axis=1)
        state += k * (beta[:, None] * error)[:, None, :]
        return state, (key_size**-0.5 if scale is None else scale) * jnp.sum(q * state, axis=1)

    walk = step, (q, k, v, g, beta), (heads, key_size, value_size)
    if segment_ids is not None:
        check_segments_alone(segment_ids, cu_seqlens, initial_state, output_final_state)
        return scan_segments(*walk, segment_ids).astype(v.dtype), None
    out, states = scan_sequences(*walk, initial_state, cu_seqlens, state_indices)
    return out.astype(v.dtype), states if output_final_state or state_indices is not None else None


def chunk_gated_delta_rule(
    q: Array, k: Array, v: Array, *, chunk_size: int = 64, **arguments: Any
) -> tuple[Array, Array | None]:
    """The same function as `recurrent_gated_delta_rule`: the chunk size has no effect."""
    return recurrent_gated_delta_rule(q, k, v, state_indices=None, **arguments)
