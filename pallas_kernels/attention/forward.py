"""Attention's forward pass, with an online softmax.

When there are too few queries to fill the card, as in decoding, several programs split the keys of
a tile of queries. Their outputs are then weighted by their shares of the softmax's sum.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.tiling import Keys, Mask, Queries, Tiling, fold_keys, log2_scale
from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.tiles import ceil_div, program_index, tile_size
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_LOWEST = -1e30  # A row's maximum before its first key. With −inf, a difference would be NaN.
_MOST_SPLITS = 32


def forward(
    q: Array, k: Array, v: Array, last: Array | None, ends: Array | None, *, card: Card
) -> tuple[Array]:
    return (with_logsumexp(q, k, v, last, ends, card)[0],)


def with_logsumexp(
    q: Array, k: Array, v: Array, last: Array | None, ends: Array | None, card: Card
) -> tuple[Array, Array]:
    """O, and L in base 2."""
    batch, length, heads, group, _ = q.shape
    tiling = Tiling.of(q, card, min(tile_size(length * group), 128), 64, held=1)
    programs = ceil_div(length * group, tiling.height) * heads * batch
    most = min(ceil_div(k.shape[1], 2 * tiling.step), _MOST_SPLITS)
    splits = max(min(card.multiprocessors // programs, most), 1)
    rows = splits * batch, length, heads, group
    *_, out, logsumexp = launch(
        _attention,
        tiling,
        batch,
        splits,
        q,
        k,
        v,
        Mask.of(last, ends, tiling.step),
        Output((*rows, v.shape[3]), q.dtype if splits == 1 else jnp.float32),
        Output(rows, jnp.float32),
        programs=programs * splits,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    if splits == 1:
        return out, logsumexp
    out, logs = (x.reshape(splits, batch, *x.shape[1:]) for x in (out, logsumexp * math.log(2)))
    out = jnp.sum(out * jax.nn.softmax(logs, axis=0)[..., None], axis=0)
    return out.astype(q.dtype), jax.nn.logsumexp(logs, axis=0) / math.log(2)


def _attention(
    tiling: Tiling,
    batch: Index,
    splits: Index,
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    mask: Mask,
    out_ref: Ref,
    sum_ref: Ref,
) -> None:
    (_, length, heads, group, _), dot = q_ref.shape, Matmul.of(q_ref.dtype)
    tiles = ceil_div(length * group, tiling.height)
    head, row, split, tile = program_index(heads, batch, splits)
    first = (tiles - 1 - tile) * tiling.height  # The last queries take longest, so they go first.
    queries = Queries.of(q_ref, mask, row, head, first, tiling.height)
    q, scale = queries.load(q_ref), log2_scale(q_ref)

    def visit(keys: Keys, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, old_peak, total = carry
        scores = jnp.where(keys.seen_by(queries, mask, 1), dot(q, keys.load(k_ref).T), -jnp.inf)
        peak = jnp.maximum(old_peak, jnp.max(scores, axis=1) * scale)
        weights, kept = jnp.exp2(scores * scale - peak[:, None]), jnp.exp2(old_peak - peak)
        out = out * kept[:, None] + dot(weights.astype(q.dtype), keys.load(v_ref))
        return out, peak, total * kept + jnp.sum(weights, axis=1)

    zeros = jnp.zeros((tiling.height, tile_size(v_ref.shape[3])), jnp.float32)
    carry = zeros, jnp.full(tiling.height, _LOWEST, jnp.float32), jnp.zeros(tiling.height)
    out, peak, total = fold_keys(queries, mask, tiling.step, visit, carry, split, splits)
    total = jnp.where(total == 0, 1.0, total)  # A split may have no key.
    queries.store(out_ref, out * (1 / total)[:, None], split * batch + row)
    queries.store(sum_ref, peak + jnp.log(total) * math.log2(math.e), split * batch + row)
