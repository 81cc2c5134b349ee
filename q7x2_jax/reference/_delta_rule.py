"""The gated delta rule, one token at a time."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2_jax.reference._common import l2_normalize, membership, wide_dtype, without_padding


def chunk_gated_delta_rule(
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
    normalize_qk: bool = False,
    chunk_size: int = 64,
) -> tuple[Array, Array | None]:
    """`S ← exp(g)·S;  S ← S + k ⊗ beta·(v − Sᵀk);  o = scale·Sᵀq`. The chunk size has no effect."""
    (batch, length, heads, value_size), key_size = v.shape, k.shape[-1]
    dtype, wide = v.dtype, wide_dtype(v)
    number, real, count = membership(cu_seqlens, batch, length)
    q, k, v, g, beta = (without_padding(x, real).astype(wide) for x in (q, k, v, g, beta))
    if normalize_qk:
        q, k = l2_normalize(q), l2_normalize(k)
    q, k = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (q, k))
    q *= key_size**-0.5 if scale is None else scale

    def step(states: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, g, beta, number = token
        state = jnp.exp(g)[:, None, None] * states[number]
        error = v - jnp.sum(k[:, :, None] * state, axis=1)
        state += k[:, :, None] * (beta[:, None] * error)[:, None, :]
        return states.at[number].set(state), jnp.sum(q[:, :, None] * state, axis=1)

    shape = (heads, key_size, value_size)
    states = jnp.zeros((batch, count + 1, *shape), wide)  # Padding runs on a state of its own.
    if initial_state is not None:
        states = states.at[:, :count].set(initial_state.reshape(batch, count, *shape).astype(wide))
    states, out = jax.vmap(lambda *row: lax.scan(step, *row))(states, (q, k, v, g, beta, number))
    final = states[:, :count].reshape(batch * count, *shape)
    return out.astype(dtype), final if output_final_state else None
