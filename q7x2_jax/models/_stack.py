"""Runs the decoder layers, one after another.

A scan over the layers would have to stack their weights, which copies them, and it would copy each
activation that the backward pass keeps in and out again. XLA compiles each distinct kernel once
either way, and that is most of the time that it takes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from q7x2_jax.models._feed_forward import Loads
from q7x2_jax.models._layers import DecoderLayer
from q7x2_jax.models._tokens import Tokens

_call = jax.jit(DecoderLayer.__call__)  # Layers of one kind share a trace.
_recomputed_call = jax.checkpoint(_call)


def run_layers(
    layers: Sequence[DecoderLayer], x: Array, tokens: Tokens, caches: Sequence[Any] | None
) -> tuple[Array, tuple[Any, ...], list[Loads]]:
    """Also each layer's next cache, and the loads of those that report them."""
    next_caches, loads = [], []
    for layer, cache in zip(layers, caches or [None] * len(layers), strict=True):
        call = _recomputed_call if layer.options.remat and caches is None else _call
        layer, x = _with_gradients_together((layer, x))
        x, cache, own = call(layer, x, tokens, cache)
        next_caches.append(cache)
        loads += [] if own is None else [own]
    return x, tuple(next_caches), loads


@jax.custom_jvp
def _with_gradients_together(arrays: Any) -> Any:
    """The same arrays. The backward pass finishes all of their gradients before it goes on.

    XLA would leave the weights' gradients until the end, and keep all that they need until then.
    """
    return arrays


@partial(_with_gradients_together.defjvp, symbolic_zeros=True)
def _(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    moving = [x for x in jax.tree.leaves(tangents) if not isinstance(x, SymbolicZero)]
    tied = iter(lax.optimization_barrier(moving))
    return primals[0], jax.tree.map(
        lambda x: x if isinstance(x, SymbolicZero) else next(tied), tangents[0]
    )
