"""The halves of a decoder layer, written to be traced: bfloat16, on one GPU, with a cache.

Scales that change no shape, such as a softmax's temperature, are left out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

import q7x2_jax
from q7x2_jax._command.stack import Experts, Stack
from q7x2_jax._ops.gating.op import gdn_gates
from q7x2_jax.shapes._heads import Attention, LatentAttention, LinearAttention

Arrays = dict[str, Array]


class ModelStep(NamedTuple):
    """One step: each of `batch` sequences has `past` cached tokens, and gets `length` more."""

    batch: int
    length: int
    past: int


class Block(NamedTuple):
    """`run(x, arrays)` gives the output and the new cache. `arrays` has all three dicts' keys."""

    run: Callable[[Array, Arrays], tuple[Array, Any]]
    weights: dict[str, ShapeDtypeStruct]
    cache: dict[str, ShapeDtypeStruct]
    tables: dict[str, ShapeDtypeStruct]


def bf16(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.bfloat16)


def _f32(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def rms_norm(x: Array, weight: Array) -> Array:
    wide = x.astype(jnp.float32)
    scale = lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)
    return (wide * scale).astype(x.dtype) * weight


def rows_at(table: Array, indices: Array) -> Array:
    """`table[indices]`, without the index checks that would clutter a report."""
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _rope_tables(step: ModelStep, rotary_dim: int) -> dict[str, ShapeDtypeStruct]:
    positions = ShapeDtypeStruct((step.batch, step.length), jnp.int32)
    return {"angles": _f32(step.past + step.length, rotary_dim), "positions": positions}


def _append(cache: Array, new: Array) -> Array:
    new = new[:, -cache.shape[1] :]
    return lax.dynamic_update_slice_in_dim(cache, new, cache.shape[1] - new.shape[1], axis=1)


def attention(stack: Stack, heads: Attention, step: ModelStep, window: int | None) -> Block:
    size, tokens = heads.head_dim, step.past + step.length
    width = heads.q_heads * size
    weights = {
        "qkv": bf16(stack.hidden, width + 2 * heads.kv_heads * size),
        "out": bf16(width, stack.hidden),
        **({"gate": bf16(stack.hidden, width)} if stack.output_gate else {}),
        **({"q_norm": bf16(size), "k_norm": bf16(size)} if stack.qk_norm else {}),
    }
    kept = bf16(step.batch, min(tokens, window or tokens), heads.kv_heads, size)

    def run(x: Array, w: Arrays) -> tuple[Array, Any]:
        qkv = q7x2_jax.split_qkv_rmsnorm_rope(
            *(x @ w["qkv"], w["angles"], w["positions"]),
            num_q_heads=heads.q_heads,
            num_kv_heads=heads.kv_heads,
            q_weight=w.get("q_norm"),
            k_weight=w.get("k_norm"),
        )
        q, k, v = (part.reshape(*x.shape[:2], -1, size) for part in qkv)
        cache = _append(w["keys"], k), _append(w["values"], v)
        if step.past:
            y = jax.nn.dot_product_attention(q, *cache)
        else:
            local = None if window is None else (window - 1, 0)
            y = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=local)
        y = y.reshape(*x.shape[:2], width)
        if stack.output_gate:
            y *= jax.nn.sigmoid(x @ w["gate"])
        return y @ w["out"], cache

    return Block(run, weights, {"keys": kept, "values": kept}, _rope_tables(step, heads.rotary_dim))


def latent_attention(stack: Stack, heads: LatentAttention, step: ModelStep) -> Block:
    """Prefill expands the latent into keys and values. Decoding attends to the latent itself."""
    rank, plain, rotary = heads.kv_rank, heads.plain_dim, heads.rotary_dim
    weights = {
        "down": bf16(stack.hidden, heads.q_rank + rank + rotary),
        "kv_norm": bf16(rank),
        **({"q_norm": bf16(heads.q_rank)} if heads.q_rank else {}),
        "q": bf16(heads.q_rank or stack.hidden, heads.heads * (plain + rotary)),
        "k": bf16(rank, heads.heads, plain),
        "v": bf16(rank, heads.heads, heads.v_dim),
        "out": bf16(heads.heads * heads.v_dim, stack.hidden),
    }

    def run(x: Array, w: Arrays) -> tuple[Array, Any]:
        q, latent, k_rope = jnp.split(x @ w["down"], [heads.q_rank, heads.q_rank + rank], axis=2)
        q = (rms_norm(q, w["q_norm"]) if heads.q_rank else x) @ w["q"]
        q, q_rope = jnp.split(q.reshape(*x.shape[:2], heads.heads, -1), [plain], axis=3)
        angles = rows_at(w["angles"], w["positions"])[:, :, None]
        q_rope, k_rope = _rotate(q_rope, angles), _rotate(k_rope[:, :, None], angles)
        latent = rms_norm(latent, w["kv_norm"])
        cache = _append(w["latents"], jnp.concatenate([latent, k_rope[:, :, 0]], axis=2))
        if step.past:
            q = jnp.concatenate([jnp.einsum("bthd,rhd->bthr", q, w["k"]), q_rope], axis=3)
            scores = jax.nn.softmax(jnp.einsum("bthr,bsr->bths", q, cache))
            y = jnp.einsum("bths,bsr->bthr", scores, cache[..., :rank])
            y = jnp.einsum("bthr,rhd->bthd", y, w["v"])
        else:
            k, v = (jnp.einsum("btr,rhd->bthd", latent, w[name]) for name in "kv")
            q = jnp.concatenate([q, q_rope], axis=3)
            k = jnp.concatenate([k, jnp.broadcast_to(k_rope, q_rope.shape)], axis=3)
            size = max(plain + rotary, heads.v_dim)  # The kernel takes only one head size.
            y = jax.nn.dot_product_attention(*(_pad(t, size) for t in (q, k, v)), is_causal=True)
        return y[..., : heads.v_dim].reshape(*x.shape[:2], -1) @ w["out"], cache

    latents = bf16(step.batch, step.past + step.length, rank + rotary)
    return Block(run, weights, {"latents": latents}, _rope_tables(step, rotary))


def _rotate(x: Array, angles: Array) -> Array:
    (a, b), (cos, sin) = jnp.split(x, 2, axis=-1), jnp.split(angles, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _pad(x: Array, size: int) -> Array:
    return x if x.shape[3] == size else jnp.pad(x, [(0, 0)] * 3 + [(0, size - x.shape[3])])


def linear_attention(stack: Stack, heads: LinearAttention, step: ModelStep) -> Block:
    keys, values = heads.k_heads * heads.k_dim, heads.v_heads * heads.v_dim
    weights = {
        "qkv": bf16(stack.hidden, heads.channels),
        "z": bf16(stack.hidden, values),
        "ba": bf16(stack.hidden, 2 * heads.v_heads),
        "conv": bf16(heads.channels, heads.taps),
        "a_log": bf16(heads.v_heads),
        "dt_bias": bf16(heads.v_heads),
        "out_norm": bf16(heads.v_dim),
        "out": bf16(values, stack.hidden),
    }
    cache = {
        "conv_state": bf16(step.batch, heads.taps - 1, heads.channels),
        "state": _f32(step.batch, heads.v_heads, heads.k_dim, heads.v_dim),
    }

    def run(x: Array, w: Arrays) -> tuple[Array, Any]:
        conv_state: Array | None
        if step.past:
            qkv, conv_state = q7x2_jax.causal_conv1d_update(
                x @ w["qkv"], w["conv_state"], w["conv"]
            )
        else:
            qkv, conv_state = q7x2_jax.causal_conv1d(
                x @ w["qkv"], w["conv"], output_final_state=True
            )
        q, k, v = jnp.split(qkv, [keys, 2 * keys], axis=2)
        b, a = jnp.split(x @ w["ba"], 2, axis=2)
        beta, g = gdn_gates(b, a, w["a_log"], w["dt_bias"])
        rule = q7x2_jax.recurrent_gated_delta_rule if step.past else q7x2_jax.chunk_gated_delta_rule
        y, state = rule(
            q.reshape(*x.shape[:2], heads.k_heads, -1),
            k.reshape(*x.shape[:2], heads.k_heads, -1),
            v.reshape(*x.shape[:2], heads.v_heads, -1),
            g=g,
            beta=beta,
            initial_state=w["state"] if step.past else None,
            output_final_state=True,
            normalize_qk=True,
        )
        y = q7x2_jax.gated_rmsnorm(y, (x @ w["z"]).reshape(y.shape), w["out_norm"])
        return y.reshape(*x.shape[:2], values) @ w["out"], (conv_state, state)

    return Block(run, weights, cache, {})


def _swiglu(both: Array) -> Array:
    gate, up = jnp.split(both, 2, axis=-1)
    return jax.nn.silu(gate) * up


def mlp(hidden: int, width: int) -> Block:
    weights = {"up": bf16(hidden, 2 * width), "down": bf16(width, hidden)}
    return Block(lambda x, w: (_swiglu(x @ w["up"]) @ w["down"], None), weights, {}, {})


def mixture(hidden: int, experts: Experts) -> Block:
    """Sorts the tokens by expert, so that each expert multiplies only its own rows."""
    shared = mlp(hidden, experts.shared_width)
    weights = {
        "router": bf16(hidden, experts.count),
        "experts_up": bf16(experts.count, hidden, 2 * experts.width),
        "experts_down": bf16(experts.count, experts.width, hidden),
        **(shared.weights if experts.shared_width else {}),
        **({"shared_gate": bf16(hidden, 1)} if experts.shared_gate else {}),
    }

    def run(x: Array, w: Arrays) -> tuple[Array, Any]:
        tokens = x.reshape(-1, hidden)
        shares, chosen = lax.top_k(jax.nn.softmax(tokens @ w["router"]), experts.active)
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.zeros(experts.count, jnp.int32).at[chosen].add(1, wrap_negative_indices=False)
        rows = rows_at(tokens, lax.div(order, experts.active))
        rows = _swiglu(lax.ragged_dot(rows, w["experts_up"], sizes))
        rows = lax.ragged_dot(rows, w["experts_down"], sizes)
        rows = rows_at(rows, jnp.argsort(order)).reshape(-1, experts.active, hidden)
        y = (rows * shares[..., None]).sum(axis=1).reshape(x.shape)
        if experts.shared_width:
            extra, _ = shared.run(x, w)
            y += extra * jax.nn.sigmoid(x @ w["shared_gate"]) if experts.shared_gate else extra
        return y, None

    return Block(run, weights, {}, {})
