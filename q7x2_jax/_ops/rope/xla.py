"""The QKV split, RMS norm and RoPE, in plain JAX."""

import jax.numpy as jnp
from jax import Array, lax


def forward(
    qkv: Array,
    q_weight: Array | None,
    k_weight: Array | None,
    q_bias: Array | None,
    k_bias: Array | None,
    cache: Array,
    positions: Array,
    *,
    num_q_heads: int,
    num_kv_heads: int,
    eps: float,
    weight_offset: float,
    interleaved: bool,
) -> tuple[Array, Array, Array]:
    size, rotary = qkv.shape[2] // (num_q_heads + 2 * num_kv_heads), cache.shape[1]
    cached = ((positions >= 0) & (positions < len(cache)))[..., None]
    angles = cache[positions.clip(0, len(cache) - 1)].astype(jnp.float32)
    cos, sin = jnp.split(angles[:, :, None], 2, axis=-1)

    def transform(flat: Array, weight: Array | None, bias: Array | None) -> Array:
        x = flat.reshape(*flat.shape[:2], flat.shape[2] // size, size).astype(jnp.float32)
        if weight is not None:
            x *= lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
            x *= weight_offset + weight.astype(jnp.float32)
        if bias is not None:
            x += bias.astype(jnp.float32)
        pairs, axis = ((rotary // 2, 2), -1) if interleaved else ((2, rotary // 2), -2)
        a, b = jnp.unstack(x[..., :rotary].reshape(*x.shape[:3], *pairs), axis=axis)
        turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=axis)
        y = jnp.concatenate([turned.reshape(*x.shape[:3], rotary), x[..., rotary:]], axis=-1)
        return jnp.where(cached, y.reshape(flat.shape), jnp.nan).astype(flat.dtype)

    q, k, v = jnp.split(qkv, [num_q_heads * size, (num_q_heads + num_kv_heads) * size], axis=-1)
    return transform(q, q_weight, q_bias), transform(k, k_weight, k_bias), v
