"""Kimi Linear's full attention: multi-head latent attention, without RoPE.

A token's keys and values are projections of one short latent vector, and all heads' keys end in the
same few channels. The cache keeps only those two. To attend to it, the keys' projection moves over
to the queries, and the values' comes after the softmax.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import P
from jaxtyping import Array, Float

from q7x2_jax._blocks.adapted import Adapted, plain
from q7x2_jax._blocks.common import Arrays, Axis, Shape, project
from q7x2_jax._core.configs.stack import LatentAttention as Heads
from q7x2_jax.models._attend import attend, with_tokens
from q7x2_jax.models._modules import Block, Mixer, Options
from q7x2_jax.models._placement import on_each_device
from q7x2_jax.models._tokens import Tokens

_EPS = 1e-6  # The latent's norm does not follow the config.
_KERNELS = {
    "q_proj": "q_kernel",
    "kv_a_proj_with_mqa": "latent_kernel",
    "kv_b_proj": "kv_kernel",
    "o_proj": "out_kernel",
}


class LatentCache(NamedTuple):
    """Each row's tokens are at its front."""

    latents: Float[Array, "B max_length rank+shared"]

    @property
    def max_length(self) -> int:
        return self.latents.shape[1]


class LatentAttention(Block, Mixer):
    layer_type = "full_attention"
    prefix = "self_attn."
    follows_trees = True

    def __init__(self, options: Options, rngs: nnx.Rngs) -> None:
        stack = options.settings.stack
        own = stack.attention
        assert isinstance(own, Heads)
        hidden, heads = Axis(stack.hidden, "embed"), Axis(own.heads, "heads")
        shapes: dict[str, Shape] = {
            "q_kernel": (hidden, heads, own.plain_dim + own.rotary_dim),
            "latent_kernel": (hidden, own.kv_rank + own.rotary_dim),
            "latent_norm": (own.kv_rank,),
            "kv_kernel": (own.kv_rank, heads, own.plain_dim + own.v_dim),
            "out_kernel": (heads, own.v_dim, hidden),
        }
        super().__init__(options, shapes, rngs)
        self.heads = own

    def mix(self, x: Array, tokens: Tokens, cache: LatentCache | None) -> tuple[Array, Any]:
        weights, options, axes = self.weights, self.options, self.options.placement.axes
        rows = P(axes("rows", len(x)))
        by_heads = P(*rows, None, axes("heads", self.heads.heads))
        q = project("btd,dhc->bthc", x, weights["q_kernel"], options.others)
        both = project("btd,dc->btc", x, weights["latent_kernel"], options.others)
        latent, shared = jnp.split(both, [self.heads.kv_rank], axis=2)
        latent = options.norm(latent, weights["latent_norm"], _EPS)
        if cache is not None:
            new = LatentCache(jnp.concatenate([latent, shared], axis=2))
            cache = on_each_device(with_tokens, rows, rows)(cache, new, tokens)
        if cache is None or tokens.is_first:
            kv = project("btr,rhc->bthc", latent, weights["kv_kernel"], options.others)
            specs = by_heads, by_heads, rows, rows
            y = on_each_device(partial(_expanded, options), specs, by_heads)(q, kv, shared, tokens)
        else:
            in_latents = on_each_device(
                partial(_in_latents, self.heads), (by_heads, rows, rows), by_heads
            )
            y = _absorbed(
                self.heads, weights["kv_kernel"], q, lambda q: in_latents(q, cache, tokens)
            )
        return project("bthc,hcd->btd", y, weights["out_kernel"], options.others), cache

    def empty_cache(self, rows: int, max_length: int) -> LatentCache:
        size = self.heads.kv_rank + self.heads.rotary_dim
        return LatentCache(jnp.zeros((rows, max_length, size), self.options.dtype))

    def read(self, arrays: Arrays) -> Arrays:
        kernels = {ours: arrays[f"{theirs}.weight"].T for theirs, ours in _KERNELS.items()}
        return kernels | {"latent_norm": arrays["kv_a_layernorm.weight"]}

    def spread(self, name: str, b: Float[Array, "R outputs"]) -> Arrays:
        return {_KERNELS[name]: b}

    def write(self, values: Arrays) -> Arrays:
        out = values["out_kernel"]
        kernels = {**values, "out_kernel": out.reshape(-1, out.shape[2])}
        return {"kv_a_layernorm.weight": values["latent_norm"]} | {
            f"{theirs}.weight": kernels[ours].reshape(len(kernels[ours]), -1).T
            for theirs, ours in _KERNELS.items()
        }


def _expanded(options: Options, q: Array, kv: Array, shared: Array, tokens: Tokens) -> Array:
    k, v = jnp.split(kv, [q.shape[3] - shared.shape[2]], axis=3)
    k = jnp.concatenate([k, shared[:, :, None].repeat(q.shape[2], axis=2)], axis=3)
    return attend(q, k, v, ends=tokens.ends, implementation=options.others)


def _absorbed(heads: Heads, kernel: Array | Adapted, q: Array, in_latents: Any) -> Array:
    """An adapter passes through its own rank, so that its update is not rounded away."""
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


def _in_latents(heads: Heads, q: Array, cache: LatentCache, tokens: Tokens) -> Array:
    """Such heads are too large for the kernels. The scale stays that of the expanded ones."""
    q *= (q.shape[3] / (heads.plain_dim + heads.rotary_dim)) ** 0.5
    k, last = cache.latents[:, :, None], jnp.minimum(tokens.positions, cache.max_length - 1)
    return attend(q, k, k[..., : heads.kv_rank], last=last, implementation="xla")
