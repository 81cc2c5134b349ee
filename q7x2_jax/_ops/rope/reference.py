"""The step between a full-attention layer's projection and its attention."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from q7x2_jax._ops.common.reference import wide_dtype


def split_qkv_rmsnorm_rope(
    qkv: Array,
    cos_sin_cache: Array,
    positions: Array,
    *,
    num_q_heads: int,
    num_kv_heads: int,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    q_bias: Array | None = None,
    k_bias: Array | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
) -> tuple[Array, Array, Array]:
    """q, k and v, with each head of q and k normalised, scaled, shifted and rotated."""
    wide, size = wide_dtype(qkv), qkv.shape[-1] // (num_q_heads + 2 * num_kv_heads)
    cache, positions = lax.stop_gradient(jnp.asarray(cos_sin_cache)), jnp.asarray(positions)
    cos, sin = jnp.split(cache[positions][..., None, :].astype(wide), 2, axis=-1)
    cached = ((positions >= 0) & (positions < len(cache)))[..., None]
    pair = jnp.arange(cos.shape[-1])
    first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))

    def transform(flat: Array, weight: Array | None, bias: Array | None) -> Array:
        x = flat.reshape(*flat.shape[:-1], flat.shape[-1] // size, size).astype(wide)
        if weight is not None:
            rms = jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
            x = x / rms * (weight_offset + weight.astype(wide)) + (0 if bias is None else bias)
        a, b = x[..., first], x[..., second]
        x = x.at[..., first].set(a * cos - b * sin).at[..., second].set(b * cos + a * sin)
        return jnp.where(cached, x.reshape(flat.shape), jnp.nan).astype(flat.dtype)

    q, k, v = jnp.split(qkv, [num_q_heads * size, (num_q_heads + num_kv_heads) * size], axis=-1)
    return transform(q, q_weight, q_bias), transform(k, k_weight, k_bias), v


def rope_cache(
    max_positions: int, rotary_dim: int, *, base: float = 10000.0, dtype: DTypeLike = jnp.float32
) -> Array:
    """`cos(p·f) | sin(p·f)` for each position p, with `f[i] = base^(−2i / rotary_dim)`."""
    wide = jnp.promote_types(dtype, jnp.float32)
    frequencies = base ** -(jnp.arange(0, rotary_dim, 2, dtype=wide) / rotary_dim)
    angles = jnp.outer(jnp.arange(max_positions, dtype=wide), frequencies)
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1).astype(dtype)
