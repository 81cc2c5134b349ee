"""The mixer of a full-attention layer: grouped-query attention, with RoPE."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import P
from jaxtyping import Array, Float

from q7x2_jax._blocks import attention
from q7x2_jax._blocks.common import Arrays
from q7x2_jax._core.configs.stack import Attention as Heads
from q7x2_jax._core.rope_table import table_at
from q7x2_jax.models._attend import attend, with_tokens
from q7x2_jax.models._modules import Block, Mixer, Options
from q7x2_jax.models._placement import on_each_device
from q7x2_jax.models._tokens import Tokens


class KeyValueCache(NamedTuple):
    """An attention layer's cache. Each row's tokens are at its front."""

    keys: Float[Array, "B max_length Hkv size"]
    values: Float[Array, "B max_length Hkv size"]

    @property
    def max_length(self) -> int:
        return self.keys.shape[1]


class Attention(Block, Mixer):
    layer_type = "full_attention"
    prefix = "self_attn."
    follows_trees = True

    def __init__(self, options: Options, rngs: nnx.Rngs) -> None:
        stack = options.settings.stack
        assert isinstance(stack.attention, Heads)
        super().__init__(options, attention.attention_shapes(stack, stack.attention), rngs)
        self.heads = stack.attention

    @property
    def _q_parts(self) -> int:
        return 1 + self.options.settings.stack.output_gate

    def mix(self, x: Array, tokens: Tokens, cache: KeyValueCache | None) -> tuple[Array, Any]:
        weights, spec = self.weights, self.cache_specs(self.options, len(x))
        mix = on_each_device(
            partial(_mix, self.options, self.heads), (P(spec[0]), P(), spec, spec), (spec, spec)
        )
        norms = weights["q_norm"], weights["k_norm"]

        def normed_mix(qkv: Array) -> tuple[Array, Any]:
            if self.options.settings.stack.olmo_norms:
                return mix(
                    tokens, (None, None), cache, _norm_across_heads(self.options, qkv, *norms)
                )
            return mix(tokens, norms, cache, qkv)

        return attention.attention(weights, x, normed_mix, self.options.others)

    def empty_cache(self, rows: int, max_length: int) -> KeyValueCache:
        shape = rows, max_length, self.heads.kv_heads, self.heads.head_dim
        return KeyValueCache._make(jnp.zeros(shape, self.options.dtype) for _ in "kv")

    def cache_specs(self, options: Options, rows: int) -> P:
        """Also of other arrays whose third axis counts heads."""
        axes = options.placement.axes
        return P(axes("rows", rows), None, axes("heads", self.heads.kv_heads))

    def read(self, arrays: Mapping[str, Any]) -> Arrays:
        """Each query head's rows of `q_proj` are followed by its gate's, if it has one."""
        groups, size = self.heads.kv_heads, self.heads.head_dim
        width = arrays["q_proj.weight"].shape[1]
        gated = arrays["q_proj.weight"].reshape(groups, -1, self._q_parts, size, width)
        q, *gate = np.moveaxis(gated, 2, 0)
        k, v = (arrays[f"{x}_proj.weight"].reshape(groups, 1, size, width) for x in "kv")
        return {
            "qkv_kernel": np.moveaxis(np.concatenate([q, k, v], axis=1), 3, 0),
            **({"gate_kernel": np.moveaxis(gate[0], 3, 0)} if gate else {}),
            "q_norm": arrays["q_norm.weight"],
            "k_norm": arrays["k_norm.weight"],
            "out_kernel": arrays["o_proj.weight"].T,
        }

    def spread(self, name: str, b: Float[Array, "R outputs"]) -> Arrays:
        """An adapter's second matrix, laid out as the outputs of the kernels that it adds to."""
        groups, size = self.heads.kv_heads, self.heads.head_dim
        group, others = self.heads.q_heads // groups, {}
        if name == "o_proj":
            return {"out_kernel": b}
        if name == "q_proj" and self._q_parts == 2:
            b, others["gate_kernel"] = jnp.unstack(b.reshape(-1, groups, group, 2, size), axis=3)
        around = {"q_proj": (0, 2), "k_proj": (group, 1), "v_proj": (group + 1, 0)}[name]
        heads = b.reshape(len(b), groups, -1, size)
        return {"qkv_kernel": jnp.pad(heads, ((0, 0), (0, 0), around, (0, 0))), **others}

    def write(self, values: Arrays) -> Arrays:
        qkv, hidden = values["qkv_kernel"], len(values["qkv_kernel"])
        gated = qkv[:, :, :-2]
        if self._q_parts == 2:
            gated = jnp.stack([gated, values["gate_kernel"]], axis=3)
        kernels = {"q": gated, "k": qkv[:, :, -2], "v": qkv[:, :, -1]}
        return {
            **{f"{name}_proj.weight": x.reshape(hidden, -1).T for name, x in kernels.items()},
            "q_norm.weight": values["q_norm"],
            "k_norm.weight": values["k_norm"],
            "o_proj.weight": values["out_kernel"].reshape(-1, hidden).T,
        }


def _norm_across_heads(options: Options, qkv: Array, q_norm: Array, k_norm: Array) -> Array:
    def norm(x: Array, weight: Array) -> Array:
        flat = x.reshape(*x.shape[:2], -1)
        return options.norm(flat, weight, options.settings.eps).reshape(x.shape)

    q, k, v = jnp.split(qkv, [qkv.shape[3] - 2, qkv.shape[3] - 1], axis=3)
    return jnp.concatenate([norm(q, q_norm), norm(k, k_norm), v], axis=3)


def _mix(
    options: Options, heads: Heads, tokens: Tokens, norms: Any, cache: Any, qkv: Array
) -> tuple[Array, KeyValueCache | None]:
    """From the projection to the attention's output, for one device's rows and heads."""
    implementation, positions = options.others, tokens.positions
    slowing, amplitude = options.settings.yarn or (1, 1)
    table = table_at(jnp, positions.ravel(), heads.rotary_dim, options.settings.rope_base, slowing)
    q, k, v = attention.split_heads(
        qkv,
        table * amplitude,
        jnp.arange(positions.size, dtype=jnp.int32).reshape(positions.shape),
        *norms,
        eps=options.settings.eps,
        implementation=implementation,
    )
    if cache is not None:
        cache = with_tokens(cache, KeyValueCache(k, v), tokens)
    if tokens.is_first:
        return attend(q, k, v, ends=tokens.ends, implementation=implementation), cache
    last = jnp.minimum(positions, cache.max_length - 1)
    return attend(q, cache.keys, cache.values, last=last, implementation=implementation), cache
