"""A whole decoder as a function of abstract arrays, from token ids to the next token's logits."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from q7x2_jax import markers
from q7x2_jax._blocks.common import Arrays, rms_norm, rows_at
from q7x2_jax._command import blocks
from q7x2_jax._command.blocks import EPS, Block, ModelStep, bf16
from q7x2_jax._core.configs.stack import LINEAR, SLIDING, SPARSE, LatentAttention, Layer, Stack
from q7x2_jax._core.cost.work import nbytes


class Decoder:
    """`decoder(decoder.arrays)` is one step. It traces one layer of each kind, and copies it."""

    def __init__(self, stack: Stack, step: ModelStep) -> None:
        kinds = list(dict.fromkeys(stack.layers))
        self._regions = [kinds.index(layer) for layer in stack.layers]
        self._blocks = [_blocks(stack, kind, step) for kind in kinds]
        norm, table = bf16(stack.hidden), bf16(stack.vocabulary, stack.hidden)
        self.arrays = {
            "ids": jax.ShapeDtypeStruct((step.batch, step.length), jnp.int32),
            "embedding": table,
            "layers": [
                [{"norm": norm, **x.weights, **x.cache, **x.tables} for x in layer]
                for layer in self._blocks
            ],
            "norm": norm,
            "head": table,
        }
        every = [block for region in self._regions for block in self._blocks[region]]
        outer = [*[table] * (1 if stack.tied_embeddings else 2), *[norm] * (len(every) + 1)]
        self.weight_bytes = nbytes(*outer, *(x for block in every for x in block.weights.values()))
        self.cache_bytes = nbytes(*(x for block in every for x in block.cache.values()))

    def __call__(self, arrays: dict[str, Any]) -> tuple[Array, object]:
        x, caches = rows_at(arrays["embedding"], arrays["ids"]), {}
        for region in self._regions:
            if region in caches:
                x = markers.copy_region(x, region)
                continue
            x = markers.mark_region_begin(x, region)
            x, caches[region] = _layer(x, self._blocks[region], arrays["layers"][region])
            x = markers.mark_region_end(x, region)
        return rms_norm(x[:, -1], arrays["norm"], EPS) @ arrays["head"].T, caches


def _layer(
    x: Array, halves: Iterable[Block], arrays: Iterable[Arrays]
) -> tuple[Array, list[object]]:
    caches = []
    for block, own in zip(halves, arrays, strict=True):
        y, cache = block.run(rms_norm(x, own["norm"], EPS), own)
        x = x + y
        caches.append(cache)
    return x, caches


def _blocks(stack: Stack, layer: Layer, step: ModelStep) -> tuple[Block, Block]:
    if layer.mixer == LINEAR and stack.linear:
        mixer = blocks.linear_attention(stack, stack.linear, step)
    elif isinstance(stack.attention, LatentAttention):
        mixer = blocks.latent_attention(stack, stack.attention, step)
    else:
        window = stack.window if layer.mixer == SLIDING else None
        mixer = blocks.attention(stack, stack.attention, step, window)
    if layer.feed_forward == SPARSE and stack.experts:
        return mixer, blocks.mixture(stack.hidden, stack.experts)
    return mixer, blocks.mlp(stack.hidden, stack.mlp_width)
