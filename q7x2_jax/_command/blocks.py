"""The halves of a decoder layer as an estimate traces them: bfloat16, on one GPU, with a cache.

They run `CausalLM`'s own blocks. Scales that change no shape, such as a softmax's temperature, are
left out.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from q7x2_jax._blocks import attention as _attention
from q7x2_jax._blocks import feed_forward
from q7x2_jax._blocks import latent_attention as _latent
from q7x2_jax._blocks.common import Arrays, Shape, project, rows_at, sizes
from q7x2_jax._blocks.linear_attention import Dims, GatedDeltaNetCache, gated_delta_net
from q7x2_jax._blocks.padding import Padding
from q7x2_jax._core.configs.stack import Attention, Experts, LatentAttention, LinearAttention, Stack

EPS = 1e-6


class ModelStep(NamedTuple):
    """One step: each of `batch` sequences has `past` cached tokens, and gets `length` more."""

    batch: int
    length: int
    past: int


class Block(NamedTuple):
    """`run(x, arrays)` gives the output and the new cache. `arrays` has all three dicts' keys."""

    run: Callable[[Array, Arrays], tuple[Array, object]]
    weights: dict[str, ShapeDtypeStruct]
    cache: dict[str, ShapeDtypeStruct]
    tables: dict[str, ShapeDtypeStruct]


def bf16(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.bfloat16)


def _abstract(shapes: Mapping[str, Shape]) -> dict[str, ShapeDtypeStruct]:
    return {name: bf16(*sizes(shape)) for name, shape in shapes.items()}


def _rope_tables(step: ModelStep, rotary_dim: int) -> dict[str, ShapeDtypeStruct]:
    positions = ShapeDtypeStruct((step.batch, step.length), jnp.int32)
    angles = ShapeDtypeStruct((step.past + step.length, rotary_dim), jnp.float32)
    return {"angles": angles, "positions": positions}


def _append(cache: Array, new: Array) -> Array:
    new = new[:, -cache.shape[1] :]
    return lax.dynamic_update_slice_in_dim(cache, new, cache.shape[1] - new.shape[1], axis=1)


def attention(stack: Stack, heads: Attention, step: ModelStep, window: int | None) -> Block:
    tokens = step.past + step.length
    kept = bf16(step.batch, min(tokens, window or tokens), heads.kv_heads, heads.head_dim)

    def mix(w: Arrays, qkv: Array) -> tuple[Array, object]:
        norms = w.get("q_norm"), w.get("k_norm")
        q, k, v = _attention.split_heads(qkv, w["angles"], w["positions"], *norms)
        cache = _append(w["keys"], k), _append(w["values"], v)
        if step.past:
            return jax.nn.dot_product_attention(q, *cache), cache
        local = None if window is None else (window - 1, 0)
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=local), cache

    return Block(
        lambda x, w: _attention.attention(w, x, lambda qkv: mix(w, qkv)),
        _abstract(_attention.attention_shapes(stack, heads)),
        {"keys": kept, "values": kept},
        _rope_tables(step, heads.rotary_dim),
    )


def latent_attention(stack: Stack, heads: LatentAttention, step: ModelStep) -> Block:
    """Prefill expands the latent into keys and values. Decoding attends to the latent itself."""

    def mix(w: Arrays, q: Array, latent: Array, shared: Array) -> tuple[Array, Array]:
        if heads.rotary_dim:
            angles = rows_at(w["angles"], w["positions"])
            q, turning = jnp.split(q, [heads.plain_dim], axis=3)
            q = jnp.concatenate([q, _rotate(turning, angles[:, :, None])], axis=3)
            shared = _rotate(shared, angles)
        cache = _append(w["latents"], jnp.concatenate([latent, shared], axis=2))

        def in_latents(q: Array) -> Array:
            scores = jax.nn.softmax(jnp.einsum("bthr,bsr->bths", q, cache))
            return jnp.einsum("bths,bsr->bthr", scores, cache[..., : heads.kv_rank])

        if step.past:
            return _latent.absorbed(heads, w["kv_kernel"], q, in_latents), cache
        kv = project("btr,rhc->bthc", latent, w["kv_kernel"])
        k, v = _latent.keys_and_values(heads, kv, shared)
        size = max(k.shape[3], v.shape[3])  # The kernel takes only one head size.
        y = jax.nn.dot_product_attention(*(_pad(t, size) for t in (q, k, v)), is_causal=True)
        return y[..., : heads.v_dim], cache

    return Block(
        lambda x, w: _latent.latent_attention(w, x, heads, partial(mix, w)),
        _abstract(_latent.latent_shapes(stack.hidden, heads)),
        {"latents": bf16(step.batch, step.past + step.length, heads.kv_rank + heads.rotary_dim)},
        _rope_tables(step, heads.rotary_dim),
    )


def _rotate(x: Array, angles: Array) -> Array:
    (a, b), (cos, sin) = jnp.split(x, 2, axis=-1), jnp.split(angles, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _pad(x: Array, size: int) -> Array:
    return x if x.shape[3] == size else jnp.pad(x, [(0, 0)] * 3 + [(0, size - x.shape[3])])


def linear_attention(stack: Stack, heads: LinearAttention, step: ModelStep) -> Block:
    dims = Dims.of(stack.hidden, heads)
    conv, state = dims.cache_shapes(step.batch)
    return Block(
        lambda x, w: gated_delta_net(
            w, x, Padding(), GatedDeltaNetCache(w["past"], w["state"]), heads.options
        ),
        _abstract({name: dims.shape(name) for name in dims.axes}),
        {"past": bf16(*conv), "state": ShapeDtypeStruct(state, jnp.float32)},
        {},
    )


def mlp(hidden: int, width: int) -> Block:
    weights = _abstract(feed_forward.mlp_shapes(hidden, width))
    return Block(lambda x, w: (feed_forward.mlp(w, x), None), weights, {}, {})


def mixture(hidden: int, experts: Experts) -> Block:
    weights = _abstract(feed_forward.mixture_shapes(hidden, experts))
    return Block(lambda x, w: (feed_forward.mixture(w, x, experts), None), weights, {}, {})
