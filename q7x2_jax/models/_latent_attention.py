"""Kimi Linear's full attention: multi-head latent attention, without RoPE."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import P
from jaxtyping import Array, Float

from q7x2_jax._blocks import latent_attention as block
from q7x2_jax._blocks.common import Arrays, project
from q7x2_jax._core.configs.stack import LatentAttention as Heads
from q7x2_jax.models._attend import attend, with_tokens
from q7x2_jax.models._modules import Block, Mixer, Options
from q7x2_jax.models._placement import on_each_device
from q7x2_jax.models._tokens import Tokens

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
        assert isinstance(stack.attention, Heads)
        super().__init__(options, block.latent_shapes(stack.hidden, stack.attention), rngs)
        self.heads = stack.attention

    def mix(self, x: Array, tokens: Tokens, cache: LatentCache | None) -> tuple[Array, Any]:
        mix = partial(self._attend, tokens, cache)
        return block.latent_attention(self.weights, x, self.heads, mix, self.options.others)

    def _attend(
        self, tokens: Tokens, cache: LatentCache | None, q: Array, latent: Array, shared: Array
    ) -> tuple[Array, LatentCache | None]:
        kernel, options, axes = self.weights["kv_kernel"], self.options, self.options.placement.axes
        heads, rows = self.heads, P(axes("rows", len(q)))
        by_heads = P(*rows, None, axes("heads", heads.heads))
        if cache is not None:
            new = LatentCache(jnp.concatenate([latent, shared], axis=2))
            cache = on_each_device(with_tokens, rows, rows)(cache, new, tokens)
        if cache is None or tokens.is_first:
            kv = project("btr,rhc->bthc", latent, kernel, options.others)
            specs = by_heads, by_heads, rows, rows
            expanded = on_each_device(partial(_expanded, options, heads), specs, by_heads)
            return expanded(q, kv, shared, tokens), cache
        in_latents = on_each_device(partial(_in_latents, heads), (by_heads, rows, rows), by_heads)
        return block.absorbed(heads, kernel, q, lambda q: in_latents(q, cache, tokens)), cache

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


def _expanded(
    options: Options, heads: Heads, q: Array, kv: Array, shared: Array, tokens: Tokens
) -> Array:
    k, v = block.keys_and_values(heads, kv, shared)
    return attend(q, k, v, ends=tokens.ends, implementation=options.others)


def _in_latents(heads: Heads, q: Array, cache: LatentCache, tokens: Tokens) -> Array:
    """Such heads are too large for the kernels. The scale stays that of the expanded ones."""
    q *= (q.shape[3] / (heads.plain_dim + heads.rotary_dim)) ** 0.5
    k, last = cache.latents[:, :, None], jnp.minimum(tokens.positions, cache.max_length - 1)
    return attend(q, k, k[..., : heads.kv_rank], last=last, implementation="xla")
