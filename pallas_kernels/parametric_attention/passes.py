"""The forward and backward pass, on `x: [B, T, D]` and `lengths: [B, N]`."""

from jax import Array

from pallas_kernels.common.row_tiles import row_sums
from pallas_kernels.common.sequences import flatten, unflatten
from pallas_kernels.parametric_attention import settings, spread
from pallas_kernels.parametric_attention.arrays import AttentionInputs
from pallas_kernels.parametric_attention.offsets import find_sequences
from pallas_kernels.parametric_attention.summary import Summed, summarize
from pallas_kernels.runtime.card import Card


def forward(
    x: Array,
    keys: Array | None,
    query: Array,
    lengths: Array,
    *,
    pooled: bool,
    logit_clip: float | None,
    card: Card,
) -> tuple[Array]:
    batch, length, width = x.shape
    width = max(width, len(query))
    rows, (x, keys) = find_sequences(lengths, length), flatten(x, keys)
    inputs = AttentionInputs(x, keys, query, None)
    if pooled:
        tiling = settings.pool_tiling(width, 1 + (keys is not None), backward=False)
        summary = summarize(inputs, rows, Summed.X, logit_clip, tiling, card)
        return unflatten(batch, summary.sums.values)
    tiling = settings.tiling(width, 1)
    summary = summarize(inputs, rows, Summed.NOTHING, logit_clip, tiling, card)
    return unflatten(batch, spread.finish(inputs, rows, summary, pooled, tiling).rows)


def backward(
    x: Array,
    keys: Array | None,
    query: Array,
    lengths: Array,
    dy: Array,
    *,
    pooled: bool,
    logit_clip: float | None,
    card: Card,
) -> tuple[Array | None, ...]:
    batch, length, width = x.shape
    width, arrays = max(width, len(query)), 1 + (keys is not None)
    tiling = settings.tiling(width, arrays + 1)
    if pooled:
        tiling = settings.pool_tiling(width, arrays, backward=True)
    rows, (x, keys, dy) = find_sequences(lengths, length), flatten(x, keys, dy)
    inputs = AttentionInputs(x, keys, query, dy)
    value = Summed.SEQUENCE_DOT if pooled else Summed.ROW_DOT
    summary = summarize(inputs, rows, value, logit_clip, tiling, card)
    dx, d_keys, d_query = spread.finish(inputs, rows, summary, pooled, tiling)
    return *unflatten(batch, dx, d_keys), row_sums(d_query, batch)
