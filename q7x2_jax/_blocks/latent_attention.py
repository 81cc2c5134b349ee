"""Multi-head latent attention, around the softmax and its cache, which the caller supplies.

A token's keys and values are projections of one short latent vector, and all heads' keys end in the
same few channels. The cache keeps only those two. To attend to it, the keys' projection moves over
to the queries, and the values' comes after the softmax.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from q7x2_jax._blocks.adapted import Adapted, plain
from q7x2_jax._blocks.common import Arrays, Axis, Shape, project, rms_norm
from q7x2_jax._core.configs.stack import LatentAttention
from q7x2_jax._core.dispatch import Implementation

_EPS = 1e-6  # These norms do not follow the config.


def latent_shapes(width: int, own: LatentAttention) -> dict[str, Shape]:
    hidden, heads = Axis(width, "embed"), Axis(own.heads, "heads")
    return {
        **({"q_down_kernel": (hidden, own.q_rank), "q_norm": (own.q_rank,)} if own.q_rank else {}),
        "q_kernel": (own.q_rank or hidden, heads, own.plain_dim + own.rotary_dim),
        "latent_kernel": (hidden, own.kv_rank + own.rotary_dim),
        "latent_norm": (own.kv_rank,),
        "kv_kernel": (own.kv_rank, heads, own.plain_dim + own.v_dim),
        **({"gate_kernel": (hidden, heads, own.gate_dim)} if own.gate_dim else {}),
        "out_kernel": (heads, own.v_dim, hidden),
    }


def latent_attention(
    weights: Arrays,
    x: Float[Array, "B T D"],
    heads: LatentAttention,
    mix: Callable[[Array, Array, Array], tuple[Array, Any]],
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "B T D"], Any]:
    """`mix` takes q, the latents and the shared channels, and gives the result and the cache."""

    def times(formula: str, x: Array, name: str) -> Array:
        return project(formula, x, weights[f"{name}_kernel"], implementation)

    def norm(x: Array, name: str) -> Array:
        return rms_norm(x, weights[f"{name}_norm"], _EPS, offset=0)

    q_input = norm(times("btd,dr->btr", x, "q_down"), "q") if heads.q_rank else x
    q = times("btd,dhc->bthc", q_input, "q")
    latent, shared = jnp.split(times("btd,dc->btc", x, "latent"), [heads.kv_rank], axis=2)
    y, cache = mix(q, norm(latent, "latent"), shared)
    y = y * jax.nn.sigmoid(times("btd,dhc->bthc", x, "gate")) if heads.gate_dim else y
    return times("bthc,hcd->btd", y, "out"), cache


def keys_and_values(heads: LatentAttention, kv: Array, shared: Array) -> tuple[Array, Array]:
    """From the latents' projection, `[B, T, H, _]`, and the shared channels."""
    k, v = jnp.split(kv, [heads.plain_dim], axis=3)
    return jnp.concatenate([k, shared[:, :, None].repeat(kv.shape[2], axis=2)], axis=3), v


def absorbed(
    heads: LatentAttention, kernel: Array | Adapted, q: Array, in_latents: Callable[[Array], Array]
) -> Array:
    """Attention to a cache, where `in_latents` is the softmax for queries that meet it as it is.

    An adapter passes through its own rank, so that its update is not rounded away.
    """
    q, shared = jnp.split(q, [heads.plain_dim], axis=3)

    def halves(x: Array) -> list[Array]:
        return jnp.split(x.astype(q.dtype).reshape(len(x), heads.heads, -1), [q.shape[3]], axis=2)

    to_latent, from_latent = (partial(jnp.einsum, x) for x in ("bthc,rhc->bthr", "bthr,rhc->bthc"))
    keys, values = halves(plain(kernel))
    moved = to_latent(q, keys)
    if isinstance(kernel, Adapted):
        a, (key_update, value_update) = kernel.a.astype(q.dtype), halves(kernel.b)
        moved += to_latent(q, key_update) @ a.T
    mixed = in_latents(jnp.concatenate([moved, shared], axis=3))
    y = from_latent(mixed, values)
    return y + from_latent(mixed @ a, value_update) if isinstance(kernel, Adapted) else y
