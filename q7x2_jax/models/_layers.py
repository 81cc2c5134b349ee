"""A decoder layer and its parts. Their parameters' names and shapes are a stored format."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import P, lax
from jaxtyping import Array, Float

from q7x2_jax._blocks import attention, feed_forward
from q7x2_jax._blocks.common import Arrays, Axis, Shape, rms_norm, sizes
from q7x2_jax._blocks.linear_attention import GatedDeltaNetCache
from q7x2_jax._core.configs.families import FAMILIES
from q7x2_jax._core.configs.stack import DENSE, FULL, LINEAR, SPARSE, Layer
from q7x2_jax._core.configs.stack import Attention as Heads
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import unless_mosaic
from q7x2_jax._ops.rope.op import rope_cache
from q7x2_jax.models._attend import attend
from q7x2_jax.models._placement import Placement, on_each_device
from q7x2_jax.models._settings import Settings
from q7x2_jax.models._tokens import Tokens
from q7x2_jax.nn import GatedDeltaNet
from q7x2_jax.nn._config import layer_arguments
from q7x2_jax.nn._parameters import sharded_param
from q7x2_jax.nn._transformers import read_weights, write_weights


@dataclass(frozen=True)
class Options:
    """What all modules of a model share."""

    settings: Settings
    placement: Placement
    dtype: Any
    param_dtype: Any
    remat: bool
    implementation: Implementation | None
    norm: Callable[[Array, Array, float], Array] = rms_norm

    @property
    def config(self) -> dict[str, Any]:
        return json.loads(self.settings.config)

    @property
    def others(self) -> Implementation | None:
        """The implementation of every op but the chunked rule."""
        return unless_mosaic(self.implementation)

    def parameter(self, shape: Shape, rngs: nnx.Rngs) -> nnx.Param:
        """A matrix is drawn as in transformers. A vector is a norm's, which scales by 1 + it."""
        if len(shape) == 1:
            value = jnp.zeros(sizes(shape), self.param_dtype)
        else:
            draw = jax.nn.initializers.normal(self.settings.initial_deviation)
            value = draw(rngs.params(), sizes(shape), self.param_dtype)
        if self.placement == Placement():
            return nnx.Param(value)
        spec = tuple(
            self.placement.axes(x.role, x.size) if isinstance(x, Axis) else None for x in shape
        )
        return sharded_param(value, spec)


class Block(nnx.Module):
    """Holds the weights of a function in `q7x2_jax._blocks`."""

    def __init__(self, options: Options, shapes: Mapping[str, Shape], rngs: nnx.Rngs) -> None:
        self.options, self.names = options, tuple(shapes)
        for name, shape in shapes.items():
            setattr(self, name, options.parameter(shape, rngs))

    @property
    def weights(self) -> dict[str, Array]:
        return {name: getattr(self, name).get_value() for name in self.names}


class Mixer(nnx.Module):
    """What a layer asks of its attention: `mix`, `empty_cache`, `cache_specs`, `read`, `write`."""

    prefix: ClassVar[str]  # Of its arrays in a checkpoint.
    names: tuple[str, ...]  # Of its parameters.


class KeyValueCache(NamedTuple):
    """An attention layer's cache. Each row's tokens are at its front."""

    keys: Float[Array, "B max_length Hkv size"]
    values: Float[Array, "B max_length Hkv size"]


class Attention(Block, Mixer):
    prefix = "self_attn."

    def __init__(self, options: Options, rngs: nnx.Rngs) -> None:
        stack = options.settings.stack
        assert isinstance(stack.attention, Heads)
        super().__init__(options, attention.attention_shapes(stack, stack.attention), rngs)
        self.heads = stack.attention

    def mix(self, x: Array, tokens: Tokens, cache: KeyValueCache | None) -> tuple[Array, Any]:
        weights, spec = self.weights, self.cache_specs(len(x))
        span = x.shape[1] if cache is None else cache.keys.shape[1]
        angles = rope_cache(span, self.heads.rotary_dim, base=self.options.settings.rope_base)
        mix = on_each_device(
            partial(_mix, self.options), (P(spec[0]), P(), P(), spec, spec), (spec, spec)
        )
        mix = partial(mix, tokens, angles, (weights["q_norm"], weights["k_norm"]), cache)
        return attention.attention(weights, x, mix, self.options.others)

    def empty_cache(self, rows: int, max_length: int) -> KeyValueCache:
        shape = rows, max_length, self.heads.kv_heads, self.heads.head_dim
        return KeyValueCache._make(jnp.zeros(shape, self.options.dtype) for _ in "kv")

    def cache_specs(self, rows: int) -> P:
        """Also of other arrays whose third axis counts heads."""
        axes = self.options.placement.axes
        return P(axes("rows", rows), None, axes("heads", self.heads.kv_heads))

    def read(self, arrays: Arrays) -> Arrays:
        """Each query head's rows of `q_proj` are followed by its gate's."""
        width, groups, _, size = self.qkv_kernel.shape
        q, gate = np.moveaxis(arrays["q_proj.weight"].reshape(groups, -1, 2, size, width), 2, 0)
        k, v = (arrays[f"{x}_proj.weight"].reshape(groups, 1, size, width) for x in "kv")
        return {
            "qkv_kernel": np.moveaxis(np.concatenate([q, k, v], axis=1), 3, 0),
            "gate_kernel": np.moveaxis(gate, 3, 0),
            "q_norm": arrays["q_norm.weight"],
            "k_norm": arrays["k_norm.weight"],
            "out_kernel": arrays["o_proj.weight"].T,
        }

    def write(self, values: Arrays) -> Arrays:
        qkv, hidden = values["qkv_kernel"], len(values["qkv_kernel"])
        gated = jnp.stack([qkv[:, :, :-2], values["gate_kernel"]], axis=3)
        kernels = {"q": gated, "k": qkv[:, :, -2], "v": qkv[:, :, -1]}
        return {
            **{f"{name}_proj.weight": x.reshape(hidden, -1).T for name, x in kernels.items()},
            "q_norm.weight": values["q_norm"],
            "k_norm.weight": values["k_norm"],
            "o_proj.weight": values["out_kernel"].reshape(-1, hidden).T,
        }


def _mix(
    options: Options, tokens: Tokens, angles: Array, norms: Any, cache: Any, qkv: Array
) -> tuple[Array, KeyValueCache | None]:
    """From the projection to the attention's output, for one device's rows and heads."""
    implementation = options.others
    q, k, v = attention.split_heads(
        qkv,
        angles,
        tokens.positions,
        *norms,
        eps=options.settings.eps,
        implementation=implementation,
    )
    if cache is not None:
        rows = jnp.arange(len(q))[:, None]
        past_end = cache.keys.shape[1]  # What is written there is dropped.
        places = jnp.where(tokens.real, tokens.positions, past_end)
        cache = KeyValueCache(
            *(
                old.at[rows, places].set(new, mode="drop")
                for old, new in zip(cache, (k, v), strict=True)
            )
        )
    run = partial(attend, may_use_cudnn=implementation != "xla")
    if tokens.is_first:
        return run(q, k, v, first=tokens.first), cache
    last = jnp.minimum(tokens.positions, cache.keys.shape[1] - 1)
    return run(q, cache.keys, cache.values, last=last), cache


class LinearAttention(GatedDeltaNet, Mixer):
    prefix = "linear_attn."

    def __init__(self, options: Options, rngs: nnx.Rngs) -> None:
        stack, sharding = options.settings.stack, None
        assert stack.linear is not None
        if options.placement != Placement():
            sizes = {"embed": stack.hidden, "heads": stack.linear.k_heads}
            sharding = {role: options.placement.axes(role, size) for role, size in sizes.items()}
        super().__init__(
            **layer_arguments(stack.hidden, stack.linear),
            dtype=options.dtype,
            param_dtype=options.param_dtype,
            kernel_init=jax.nn.initializers.normal(options.settings.initial_deviation),
            sharding=sharding,
            implementation=options.implementation,
            rngs=rngs,
        )
        self.options, self.names = options, tuple(self._dims.axes)
        self.layout = FAMILIES[options.config["model_type"].removesuffix("_text")].layout

    def mix(self, x: Array, tokens: Tokens, cache: GatedDeltaNetCache | None) -> tuple[Array, Any]:
        slots = jnp.arange(len(x)) if tokens.in_place else None
        return self(x, cu_seqlens=tokens.offsets, cache=cache, state_indices=slots)

    def empty_cache(self, rows: int, max_length: int) -> GatedDeltaNetCache:
        conv, state = self._dims.cache_shapes(rows)
        return GatedDeltaNetCache(jnp.zeros(conv, self.dtype), jnp.zeros(state, jnp.float32))

    def cache_specs(self, rows: int) -> Any:
        axes = self.options.placement.axes
        cut_rows, cut_heads = axes("rows", rows), axes("heads", self.num_k_heads)
        return GatedDeltaNetCache._make([P(cut_rows, None, cut_heads), P(cut_rows, cut_heads)])

    def read(self, arrays: Arrays) -> Arrays:
        return read_weights(self.layout, arrays, self._dims)

    def write(self, values: Arrays) -> Arrays:
        return write_weights(self.layout, values, self._dims)


class MLP(Block):
    def __init__(self, options: Options, rngs: nnx.Rngs) -> None:
        stack = options.settings.stack
        super().__init__(options, feed_forward.mlp_shapes(stack.hidden, stack.mlp_width), rngs)

    def __call__(self, x: Array) -> Array:
        return feed_forward.mlp(self.weights, x, self.options.others)


class Mixture(Block):
    def __init__(self, options: Options, rngs: nnx.Rngs) -> None:
        stack = options.settings.stack
        assert stack.experts is not None
        super().__init__(options, feed_forward.mixture_shapes(stack.hidden, stack.experts), rngs)
        self.experts = stack.experts

    def __call__(self, x: Array) -> Array:
        """Each device sorts its own tokens, and runs its share of every expert's width on them."""
        axes = self.options.placement.axes
        rows, cut = P(axes("rows", len(x))), axes("heads", self.experts.width)

        def run(*arrays: Array) -> Array:
            y = feed_forward.run_experts(*arrays, implementation=self.options.others)
            return lax.psum(y, cut) if cut else y

        specs = rows, rows, rows, P(None, None, None, cut), P(None, cut)
        everywhere = on_each_device(run, specs, rows)
        return feed_forward.mixture(self.weights, x, self.experts, everywhere, self.options.others)


_MODULES = {LINEAR: LinearAttention, FULL: Attention, DENSE: MLP, SPARSE: Mixture}


class DecoderLayer(nnx.Module):
    """A mixer, then an MLP or a mixture of experts with its router, each after its own norm."""

    def __init__(self, options: Options, kind: Layer, rngs: nnx.Rngs) -> None:
        self.options, width = options, (options.settings.stack.hidden,)
        self.mixer_norm = options.parameter(width, rngs)
        self.mixer = _MODULES[kind.mixer](options, rngs)
        self.mlp_norm = options.parameter(width, rngs)
        self.mlp = _MODULES[kind.feed_forward](options, rngs)

    def __call__(self, x: Array, tokens: Tokens, cache: Any = None) -> tuple[Array, Any]:
        norm, eps = self.options.norm, self.options.settings.eps
        by_rows = self.options.placement.by_rows
        y, cache = self.mixer.mix(by_rows(norm(x, self.mixer_norm[...], eps)), tokens, cache)
        x = by_rows(x + y)
        return by_rows(x + self.mlp(by_rows(norm(x, self.mlp_norm[...], eps)))), cache
