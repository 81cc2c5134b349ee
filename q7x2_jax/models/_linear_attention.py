"""The mixer of a linear-attention layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import P
from jaxtyping import Array

from q7x2_jax._blocks.common import Arrays
from q7x2_jax._blocks.linear_attention import GatedDeltaNetCache
from q7x2_jax._core.configs.config import Config
from q7x2_jax._core.configs.families import FAMILIES
from q7x2_jax.models._modules import Mixer, Options
from q7x2_jax.models._placement import Placement
from q7x2_jax.models._tokens import Tokens
from q7x2_jax.nn import GatedDeltaNet, KimiDeltaAttention
from q7x2_jax.nn._config import layer_arguments
from q7x2_jax.nn._delta_layer import DeltaLayer
from q7x2_jax.nn._transformers import projections, read_weights, row_groups, write_weights


class _DeltaMixer(Mixer, DeltaLayer):
    """Each subclass also has a layer of `q7x2_jax.nn` as its base."""

    layer_type = "linear_attention"
    follows_trees = True

    def __init__(self, options: Options, rngs: nnx.Rngs) -> None:
        stack, sharding = options.settings.stack, None
        assert stack.linear is not None
        if options.placement != Placement():
            sizes = {"embed": stack.hidden, "heads": stack.linear.k_heads}
            sharding = {role: options.placement.axes(role, size) for role, size in sizes.items()}
        super().__init__(  # type: ignore[call-arg]
            **layer_arguments(stack.hidden, stack.linear),
            dtype=options.dtype,
            param_dtype=options.param_dtype,
            kernel_init=jax.nn.initializers.normal(options.settings.initial_deviation),
            sharding=sharding,
            implementation=options.implementation,
            rngs=rngs,
        )
        self.layout = FAMILIES[Config("config", options.config).family].layout

    def mix(self, x: Array, tokens: Tokens, cache: GatedDeltaNetCache | None) -> tuple[Array, Any]:
        slots = jax.lax.optimization_barrier(jnp.arange(len(x))) if tokens.in_place else None
        return self(
            x, cu_seqlens=tokens.offsets, parents=tokens.parents, cache=cache, state_indices=slots
        )

    def empty_cache(self, rows: int, max_length: int) -> GatedDeltaNetCache:
        conv, state = self._dims.cache_shapes(rows)
        return GatedDeltaNetCache(jnp.zeros(conv, self.dtype), jnp.zeros(state, jnp.float32))

    def cache_specs(self, options: Options, rows: int) -> Any:
        axes = options.placement.axes
        cut_rows, cut_heads = axes("rows", rows), axes("heads", self.num_k_heads)
        return GatedDeltaNetCache._make([P(cut_rows, None, cut_heads), P(cut_rows, cut_heads)])

    def read(self, arrays: Arrays) -> Arrays:
        return read_weights(self.layout, arrays, self._dims)

    def spread(self, name: str, b: Array) -> Arrays:
        """An adapter's second matrix, laid out as the outputs of the kernels that it adds to."""
        kernels = projections(self.layout, self._dims).get(f"{name}.weight")
        if kernels is None:
            return {"out_kernel": b}
        groups = row_groups(self.layout, self._dims)
        ends = np.cumsum([np.prod(self._dims.shape(x)[1:]) // groups for x in kernels])
        pieces = jnp.split(b.reshape(len(b), groups, -1), ends[:-1], axis=2)
        return dict(zip(kernels, pieces, strict=True))

    def write(self, values: Arrays) -> Arrays:
        return write_weights(self.layout, values, self._dims)


class LinearAttention(_DeltaMixer, GatedDeltaNet):
    prefix = "linear_attn."


class KimiAttention(_DeltaMixer, KimiDeltaAttention):
    prefix = "self_attn."
