"""What the model's modules share. Their parameters' names and shapes are a stored format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import P
from jaxtyping import Array, Float

from q7x2_jax._blocks.common import Arrays, Axis, Shape, rms_norm, sizes
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import unless_mosaic
from q7x2_jax.models._placement import Placement
from q7x2_jax.models._settings import Settings
from q7x2_jax.models._tokens import Tokens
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
    def config(self) -> dict[str, Any]:
        return json.loads(self.settings.config)

    @property
    def others(self) -> Implementation | None:
        """The implementation of every op but the chunked rule."""
        return unless_mosaic(self.implementation)

    def norm(self, x: Array, weight: Array, eps: float) -> Array:
        return rms_norm(x, weight, eps, self.settings.norm_offset)

    def parameter(self, shape: Shape, rngs: nnx.Rngs) -> nnx.Param:
        """A matrix is drawn as in transformers. A vector is a norm's, which first scales by 1."""
        if len(shape) == 1:
            value = jnp.full(sizes(shape), 1 - self.settings.norm_offset, self.param_dtype)
        else:
            draw = jax.nn.initializers.normal(self.settings.initial_deviation)
            value = draw(rngs.params(), sizes(shape), self.param_dtype)
        return self.placed(value, shape)

    def placed(self, value: Array, shape: Shape) -> nnx.Param:
        """A parameter that is sharded by the roles of its axes."""
        if self.placement == Placement():
            return nnx.Param(value)
        return sharded_param(value, self.spec(shape))

    def spec(self, shape: Shape) -> tuple[Any, ...]:
        axes = self.placement.axes
        return tuple(axes(x.role, x.size) if isinstance(x, Axis) else None for x in shape)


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
    """The part of a layer that mixes tokens. To put in your own, subclass it.

    The model builds one as `cls(options, rngs)`. `options.config` is `config.json`, and
    `options.dtype` and `options.param_dtype` are the model's. A subclass sets `layer_type`, and
    defines `mix` and `empty_cache`.

    Attributes:
        layer_type: Its name in the config's `layer_types`.
        prefix: What its arrays' names start with in a checkpoint, after the layer's own prefix.
        follows_trees: Whether `mix` honours `tokens.parents`. If not, the model refuses a tree.
    """

    layer_type: ClassVar[str]
    prefix: ClassVar[str] = "mixer."
    follows_trees: ClassVar[bool] = False

    def mix(self, x: Float[Array, "B T D"], tokens: Tokens, cache: Any) -> tuple[Array, Any]:
        """The output, and the cache after these tokens, which is None if `cache` is.

        With a cache, each row is one sequence, and its real tokens come first. The output for
        padding must be finite, and is not used.
        """
        raise NotImplementedError(f"{type(self).__name__} must define mix(x, tokens, cache)")

    def empty_cache(self, rows: int, max_length: int) -> Any:
        """A pytree of arrays whose first axis is the rows.

        One whose size depends on `max_length` must give that back as an attribute.
        """
        raise NotImplementedError(f"{type(self).__name__} must define empty_cache to generate")

    def cache_specs(self, options: Options, rows: int) -> Any:
        """How a mesh cuts the cache: a `PartitionSpec` for all arrays, or a tree of them."""
        return P(options.placement.axes("rows", rows))

    def write(self, values: Arrays) -> Arrays:
        """From the parameters by name to a checkpoint's arrays. They may be traced."""
        return values

    def read(self, arrays: Arrays) -> Arrays:
        """The inverse of `write`, up to a reshape, on NumPy arrays."""
        return arrays
