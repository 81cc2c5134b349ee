"""The forward and backward pass, on `x: [B, T, D]` and `lengths: [B, N]`."""

from jax import Array

from pallas_kernels.card import Card
from pallas_kernels.parametric_attention import settings, spread
from pallas_kernels.parametric_attention.offsets import find_sequences
from pallas_kernels.parametric_attention.summary import Inputs, Value, summarize
from pallas_kernels.sequences import flatten, unflatten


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
    tiling = settings.tiling(max(width, len(query)), 1 + (pooled and keys is not None))
    rows, (x, keys) = find_sequences(lengths, length), flatten(x, keys)
    value = Value.X if pooled else Value.NOTHING
    sums, terms = summarize(Inputs(x, keys, query, None), rows, value, logit_clip, tiling, card)
    y = sums.values if pooled else spread.weighted_rows(x, rows, sums, terms, tiling)
    return unflatten(batch, y)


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
    tiling = settings.tiling(max(width, len(query)), 1 + (keys is not None) + (not pooled))
    rows, (x, keys, dy) = find_sequences(lengths, length), flatten(x, keys, dy)
    inputs, value = Inputs(x, keys, query, dy), Value.SEQUENCE_DOT if pooled else Value.ROW_DOT
    sums, terms = summarize(inputs, rows, value, logit_clip, tiling, card)
    dx, d_keys, d_query = spread.gradients(inputs, rows, sums, terms, pooled, tiling, card)
    return *unflatten(batch, dx, d_keys), d_query
