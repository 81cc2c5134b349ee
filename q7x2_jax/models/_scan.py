"""Runs the layers of a call without a cache.

Under differentiation, layers that repeat are stacked and scanned, so that the program does not grow
with the model's depth. Stacking copies their weights, so a plain call takes the layers one by one.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2_jax.models._feed_forward import Loads
from q7x2_jax.models._layers import DecoderLayer
from q7x2_jax.models._tokens import Tokens

_LONGEST_PERIOD = 8
_COSTLY = "q7x2_expert_products", "q7x2_chunk_gated_delta_rule", "dot_product_attention_fwd_wrapper"

call_layer = jax.jit(DecoderLayer.__call__)
"""Layers of one kind share a trace."""


@jax.custom_vjp
def run_layers(layers: list[DecoderLayer], x: Array, tokens: Tokens) -> tuple[Array, list[Loads]]:
    """Also the loads of each layer that reports them."""
    return _in_turn(call_layer, tokens, x, layers)


def _in_turn(
    call: Callable[..., Any], tokens: Tokens, x: Array, layers: Sequence[DecoderLayer]
) -> tuple[Array, list[Loads]]:
    loads = []
    for layer in layers:
        x, _, own = call(layer, x, tokens)
        loads += [] if own is None else [own]
    return x, loads


def _scan_layers(tokens: Tokens, layers: list[DecoderLayer], x: Array) -> tuple[Array, list[Loads]]:
    remat, loads = layers[0].options.remat, []
    for groups in _repeats(layers):
        policy, prevent_cse = None if remat else _is_costly, remat or len(groups) == 1
        call = jax.checkpoint(call_layer, policy=policy, prevent_cse=prevent_cse)
        if len(groups) == 1:
            x, own = _in_turn(call, tokens, x, groups[0])
            loads += own
        else:
            stacked = jax.tree.map_with_path(partial(_stack, x.dtype), *groups)
            x, own = lax.scan(partial(_in_turn, call, tokens), x, stacked)
            loads += [jax.tree.map(itemgetter(i), y) for i in range(len(groups)) for y in own]
    return x, loads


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
