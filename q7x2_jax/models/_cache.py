"""The model's cache: making an empty one, and checking one that a call is given."""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jaxtyping import Array, Int

from q7x2_jax._core.checks import host_values
from q7x2_jax.models._placement import on_automatic_axes
from q7x2_jax.models._tokens import Batch

if TYPE_CHECKING:
    from q7x2_jax.models._causal_lm import CausalLM


class CausalLMCache(NamedTuple):
    """What a `CausalLM` carries from one call to the next.

    Attributes:
        layers: Each mixer's own: a `GatedDeltaNetCache`, or full attention's keys and values.
        lengths: How many real tokens each row has seen.
    """

    layers: tuple[Any, ...]
    lengths: Int[Array, " B"]

    @property
    def max_length(self) -> int | None:
        """None if the model has no full attention, and so no limit."""
        return next((x.max_length for x in self.layers if hasattr(x, "max_length")), None)


@partial(jax.jit, static_argnums=(1, 2))
def empty_cache(model: "CausalLM", rows: int, max_length: int) -> CausalLMCache:
    def build() -> CausalLMCache:
        layers = tuple(layer.mixer.empty_cache(rows, max_length) for layer in model.layers)
        return placed(model, CausalLMCache(layers, jnp.zeros(rows, jnp.int32)))

    return on_automatic_axes(build, cache_specs(model, rows))()


def placed(model: "CausalLM", cache: CausalLMCache) -> CausalLMCache:
    if not jax.sharding.get_abstract_mesh().auto_axes:
        return cache
    return lax.with_sharding_constraint(cache, cache_specs(model, len(cache.lengths)))


def cache_specs(model: "CausalLM", rows: int) -> Any:
    lengths: Any = P(model.options.placement.axes("rows", rows))
    layers = tuple(layer.mixer.cache_specs(model.options, rows) for layer in model.layers)
    return CausalLMCache(layers, lengths)


def check_cache(model: "CausalLM", cache: Any, batch: Batch) -> None:
    if cache is None:
        return
    if not isinstance(cache, CausalLMCache):
        raise TypeError(f"cache must come from init_cache, got {type(cache).__name__}")
    for name, x in (("segment_ids", batch.segment_ids), ("cu_seqlens", batch.offsets)):
        if x is not None:
            raise ValueError(f"{name} and cache cannot both be given: a cached row is one sequence")
    (rows, length), limit = batch.inputs.shape[:2], cache.max_length
    if _kinds(cache) != _kinds(empty_cache.eval_shape(model, rows, limit or 1)):
        raise ValueError(
            f"cache must come from this model's init_cache, with a batch_size of {rows}, got "
            f"one with {len(cache.lengths)} rows and {len(cache.layers)} layers"
        )
    cached = host_values(cache.lengths)
    mask = np.ones((1, length)) if batch.mask is None else host_values(batch.mask)
    most = np.max((0 if cached is None else cached) + (0 if mask is None else (mask != 0).sum(1)))
    if limit is not None and most > limit:
        raise ValueError(f"a row would have {most} tokens, and the cache's max_length is {limit}")


def _kinds(cache: CausalLMCache) -> list[Any]:
    return [(x.shape, x.dtype) for x in jax.tree.leaves(cache)]
