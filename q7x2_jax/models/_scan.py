"""Runs the layers of a call without a cache.

Under differentiation, layers that repeat are stacked and scanned, so that the program does not grow
with the model's depth. Stacking copies their weights, so a plain call takes the layers one by one.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2_jax.models._layers import DecoderLayer
from q7x2_jax.models._tokens import Tokens

_LONGEST_PERIOD = 8
_COSTLY = "q7x2_expert_products", "q7x2_chunk_gated_delta_rule", "dot_product_attention_fwd_wrapper"

call_layer = jax.jit(DecoderLayer.__call__)
"""Layers of one kind share a trace."""


@jax.custom_vjp
def run_layers(layers: list[DecoderLayer], x: Array, tokens: Tokens) -> Array:
    for layer in layers:
        x, _ = call_layer(layer, x, tokens)
    return x


def _scan_layers(tokens: Tokens, layers: list[DecoderLayer], x: Array) -> Array:
    remat = layers[0].options.remat

    def run(x: Array, group: Sequence[DecoderLayer], *, in_scan: bool) -> tuple[Array, None]:
        policy = None if remat else _is_costly
        call = jax.checkpoint(call_layer, policy=policy, prevent_cse=remat or not in_scan)
        for layer in group:
            x, _ = call(layer, x, tokens)
        return x, None

    for groups in _repeats(layers):
        if len(groups) == 1:
            x, _ = run(x, groups[0], in_scan=False)
        else:
            stacked = jax.tree.map_with_path(partial(_stack, x.dtype), *groups)
            x, _ = lax.scan(partial(run, in_scan=True), x, stacked)
    return x


run_layers.defvjp(
    lambda layers, x, tokens: jax.vjp(partial(_scan_layers, tokens), layers, x),
    lambda pull_back, cotangent: (*pull_back(cotangent), None),
)


def _is_costly(primitive: Any, *operands: Any, **params: Any) -> bool:
    """Whether to keep a result for the backward pass.

    A scan copies what it keeps into a stacked array and out again. That takes longer than to repeat
    a norm, a convolution or an activation. The products with batch axes are attention's scores.
    """
    is_projection = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    return primitive.name in _COSTLY or is_projection(primitive, *operands, **params)


def _stack(dtype: Any, path: Any, *weights: Array) -> Array:
    """A projection runs in the activations' dtype, so its copy need be no wider."""
    is_projection = "_kernel" in jax.tree_util.keystr(path)
    return jnp.stack([x.astype(dtype) if is_projection else x for x in weights])


def _repeats(layers: list[DecoderLayer]) -> Iterator[list[list[DecoderLayer]]]:
    """Cuts the layers into runs, each a list of groups that are alike."""
    kinds = [(jax.tree.structure(x), [y.dtype for y in jax.tree.leaves(x)]) for x in layers]
    start = 0
    while start < len(layers):
        period, count = 1, 1
        for size in range(1, _LONGEST_PERIOD + 1):
            pattern, times = kinds[start : start + size], 1
            while kinds[start + times * size : start + (times + 1) * size] == pattern:
                times += 1
            if times > 1 and size * times > period * count:
                period, count = size, times
        yield [layers[start + i * period : start + (i + 1) * period] for i in range(count)]
        start += period * count
