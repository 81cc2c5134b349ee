"""A decoder layer and its parts. Their parameters' names and shapes are a stored format."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import P, lax
from jaxtyping import Array, Float

from q7x2_jax._blocks import attention, feed_forward
from q7x2_jax._blocks.common import Axis, Shape, rms_norm, sizes
from q7x2_jax._blocks.linear_attention import GatedDeltaNetCache
from q7x2_jax._core.configs.stack import LINEAR, SPARSE, Layer
from q7x2_jax._core.configs.stack import Attention as Heads
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import unless_mosaic
from q7x2_jax.models._attend import attend
from q7x2_jax.models._placement import Placement, on_each_device
from q7x2_jax.models._settings import Settings
from q7x2_jax.models._tokens import Tokens
from q7x2_jax.nn import GatedDeltaNet
from q7x2_jax.nn._config import layer_arguments
from q7x2_jax.nn._parameters import sharded_param


@dataclass(frozen=True)
class Options:
    """What all modules of a model share."""

    settings: Settings
    placement: Placement
    dtype: Any
    param_dtype: Any
    remat: bool
    implementation: Implementation | None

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


class KeyValueCache(NamedTuple):
    """An attention layer's cache. Each row's tokens are at its front."""

    keys: Float[Array, "B max_length Hkv size"]
    values: Float[Array, "B max_length Hkv size"]


class Attention(Block):
    def __init__(self, options: Options, rngs: nnx.Rngs) -> None:
        stack = options.settings.stack
        assert isinstance(stack.attention, Heads)
        super().__init__(options, attention.attention_shapes(stack, stack.attention), rngs)
        self.heads = stack.attention

    def __call__(
        self, x: Array, tokens: Tokens, angles: Array, cache: KeyValueCache | None, is_first: bool
    ) -> tuple[Array, KeyValueCache | None]:
        """`is_first` says that no token comes before these, so that the cache need not be read."""
        weights, spec = self.weights, self.spec(len(x))
        mix = on_each_device(
            partial(_mix, self.options, is_first), (P(spec[0]), P(), P(), spec, spec), (spec, spec)
        )
        norms = weights["q_norm"], weights["k_norm"]
        mix = partial(mix, tokens, angles, norms, cache)
        return attention.attention(weights, x, mix, self.options.others)

    def spec(self, rows: int) -> P:
        """Of the cache, and of other arrays whose third axis counts heads."""
        axes = self.options.placement.axes
        return P(axes("rows", rows), None, axes("heads", self.heads.kv_heads))


def _mix(
    options: Options,
    is_first: bool,
    tokens: Tokens,
    angles: Array,
    norms: Any,
    cache: Any,
    qkv: Array,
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
    if is_first:
        return run(q, k, v, first=tokens.first), cache
    last = jnp.minimum(tokens.positions, cache.keys.shape[1] - 1)
    return run(q, cache.keys, cache.values, last=last), cache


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


class DecoderLayer(nnx.Module):
    """Linear or full attention, then an MLP or a mixture of experts, each after its own norm."""

    def __init__(self, options: Options, kind: Layer, rngs: nnx.Rngs) -> None:
        self.options, width = options, (options.settings.stack.hidden,)
        self.mixer_norm = options.parameter(width, rngs)
        self.mixer = (_linear_attention if kind.mixer == LINEAR else Attention)(options, rngs)
        self.mlp_norm = options.parameter(width, rngs)
        self.mlp = (Mixture if kind.feed_forward == SPARSE else MLP)(options, rngs)

    def __call__(
        self,
        x: Array,
        tokens: Tokens,
        angles: Array,
        cache: Any = None,
        is_first: bool = True,
        in_place: bool = False,
    ) -> tuple[Array, Any]:
        """`in_place` takes the cache as a pool, which spares a loop's step a copy of it."""
        eps, by_rows = self.options.settings.eps, self.options.placement.by_rows
        y = by_rows(rms_norm(x, self.mixer_norm[...], eps))
        if isinstance(self.mixer, GatedDeltaNet):
            slots = jnp.arange(len(x)) if in_place else None
            y, cache = self.mixer(y, cu_seqlens=tokens.offsets, cache=cache, state_indices=slots)
        else:
            y, cache = self.mixer(y, tokens, angles, cache, is_first)
        x = by_rows(x + y)
        return by_rows(x + self.mlp(by_rows(rms_norm(x, self.mlp_norm[...], eps)))), cache

    def empty_cache(self, rows: int, max_length: int) -> Any:
        mixer, dtype = self.mixer, self.options.dtype
        if isinstance(mixer, GatedDeltaNet):
            conv, recurrent = mixer._dims.cache_shapes(rows)
            return GatedDeltaNetCache(jnp.zeros(conv, dtype), jnp.zeros(recurrent, jnp.float32))
        shape = rows, max_length, mixer.heads.kv_heads, mixer.heads.head_dim
        return KeyValueCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def cache_specs(self, rows: int) -> Any:
        mixer, axes = self.mixer, self.options.placement.axes
        if isinstance(mixer, GatedDeltaNet):
            cut_rows, cut_heads = axes("rows", rows), axes("heads", mixer.num_k_heads)
            specs: Any = P(cut_rows, None, cut_heads), P(cut_rows, cut_heads)
            return GatedDeltaNetCache(*specs)
        return KeyValueCache._make([mixer.spec(rows)] * 2)


def _linear_attention(options: Options, rngs: nnx.Rngs) -> GatedDeltaNet:
    stack = options.settings.stack
    assert stack.linear is not None
    arguments = layer_arguments(stack.hidden, stack.linear)
    placement, sharding = options.placement, None
    if placement != Placement():
        sizes = {"embed": arguments["hidden_size"], "heads": arguments["num_k_heads"]}
        sharding = {role: placement.axes(role, size) for role, size in sizes.items()}
    return GatedDeltaNet(
        **arguments,
        dtype=options.dtype,
        param_dtype=options.param_dtype,
        kernel_init=jax.nn.initializers.normal(options.settings.initial_deviation),
        sharding=sharding,
        implementation=options.implementation,
        rngs=rngs,
    )
