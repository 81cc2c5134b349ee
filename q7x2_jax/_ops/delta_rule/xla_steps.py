"""One step of the gated delta rule in plain JAX; the kernels' folders have the formulas.

Tokens come in float32 as `[rows, tokens, heads, ...]`. g has a last axis of K, or of 1.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.delta_rule.common.arguments import Options, Tokens
from q7x2_jax._ops.delta_rule.xla_triangular import solve_unit_lower
from q7x2_jax._ops.gating.xla import l2_normalize

_LOWEST_GATE = -1e4  # exp() of it is 0, as of −inf, but it may be multiplied by 0.


def token_step(state: Array, token: Tokens, *, options: Options) -> tuple[Array, Array]:
    """The state after a chunk of one token, and its output. The sums need no matmul."""
    token = token.map_tokens(lambda x: x[:, 0].astype(jnp.float32))
    q, k, v, g, beta = token.q, token.k, token.v, token.g, token.beta
    if options.normalize:
        q, k = l2_normalize(q), l2_normalize(k)
    q, k = (jnp.repeat(x, v.shape[1] // x.shape[1], axis=1)[..., None] for x in (q, k))
    decay = jnp.exp(g)[..., None]
    error = beta[..., None] * (v - jnp.sum(decay * k * state, axis=2))
    out = jnp.sum(decay * q * state, axis=2) + jnp.sum(q * k, axis=2) * error
    return decay * state + k * error[:, :, None], options.scale * out[:, None]


def chunk_step(
    state: Array, tokens: Tokens, *, options: Options, precision: lax.Precision
) -> tuple[Array, Array]:
    """The state after a chunk, and the chunk's output. Axis r counts a key head's value heads."""
    tokens = tokens.map_tokens(lambda x: jnp.moveaxis(x, 1, 2))
    q, k, v, g, beta = tokens.q, tokens.k, tokens.v, tokens.g, tokens.beta
    (rows, key_heads, size, _), value_heads = k.shape, v.shape[1]
    state, v, g, beta = (
        x.reshape(rows, key_heads, value_heads // key_heads, *x.shape[2:])
        for x in (state, v, g, beta)
    )
    einsum = partial(jnp.einsum, precision=precision)
    if options.normalize:
        q, k = l2_normalize(q), l2_normalize(k)
    q *= options.scale

    # Each run of gates is summed by itself. A difference of running sums would lose the small
    # gates after a large one.
    g = jnp.where(g < _LOWEST_GATE, _LOWEST_GATE, g)
    lower = jnp.tri(size, dtype=jnp.float32)
    sums = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
    spans = lower.T[:, :, None] * jnp.tril(lower, -1)[:, None, :]
    weights = jnp.exp(sums("bhrtk,tij->bhrijk", g, spans)) * (lower * beta[..., None, :])[..., None]
    from_start = jnp.exp(sums("bhrtk,it->bhrik", g, lower))

    def with_keys(x: Array) -> Array:
        if g.shape[4] == 1:
            return einsum("bhik,bhjk->bhij", x, k)[:, :, None] * weights[..., 0]
        # `tril` changes no value. It keeps XLA on a CPU from fusing the sum with the matmuls
        # below, which then read unwritten memory if the state is a constant.
        return jnp.tril(jnp.sum(x[:, :, None, :, None] * k[:, :, None, None] * weights, axis=5))

    def with_state(x: Array) -> Array:
        return einsum("bhrik,bhrkv->bhriv", x[:, :, None] * from_start, state)

    errors = solve_unit_lower(with_keys(k), v - with_state(k))
    out = with_state(q) + einsum("bhrij,bhrjv->bhriv", with_keys(q), errors)
    written = einsum("bhrjk,bhrjv->bhrkv", k[:, :, None] * weights[:, :, :, -1], errors)
    state = from_start[:, :, :, -1, :, None] * state + written
    state, out = (x.reshape(rows, value_heads, *x.shape[3:]) for x in (state, out))
    return state, jnp.moveaxis(out, 2, 1)
