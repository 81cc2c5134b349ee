"""Attention's backward pass.

With heads of 256, one gradient's tile takes half of a program's registers. So dQ, dK and dV each
have their own programs, which form the scores again. None adds to another's result, and the bits
are the same on every call.
"""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.forward import with_logsumexp
from pallas_kernels.attention.tiling import (
    Keys,
    Mask,
    Queries,
    Tiling,
    channels_of,
    fold_keys,
    log2_scale,
)
from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.tiles import block, ceil_div, program_index, store, tile_size
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch


class Operands(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    d_out: Ref
    logsumexp: Ref


def backward(
    q: Array,
    k: Array,
    v: Array,
    last: Array | None,
    ends: Array | None,
    d_out: Array,
    *,
    card: Card,
) -> tuple[Array, Array, Array]:
    out, logsumexp = with_logsumexp(q, k, v, last, ends, card)  # XLA merges it with the first call.
    (batch, length, heads, group, _), operands = q.shape, Operands(q, k, v, d_out, logsumexp)
    tiling = Tiling.of(q, card, 128, 64, held=2)
    *_, dq, row_sums = launch(
        _attention_query_gradients,
        tiling,
        batch,
        operands,
        Mask.of(last, ends, tiling.step),
        out,
        Output.like(q),
        Output.like(logsumexp),
        programs=ceil_div(length * group, tiling.height) * heads * batch,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    # A long document's first keys have the most queries. Few keys in a tile spread that work.
    tiling = Tiling.of(q, card, 64, 64, held=2)
    *_, dk, dv = launch(
        _attention_key_gradients,
        tiling,
        batch,
        operands,
        Mask.of(last, ends, tiling.height),
        row_sums,
        Output.like(k),
        Output.like(v),
        programs=2 * ceil_div(k.shape[1], tiling.height) * heads * batch,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return dq, dk, dv


def _attention_query_gradients(
    tiling: Tiling,
    batch: Index,
    given: Operands,
    mask: Mask,
    out_ref: Ref,
    dq_ref: Ref,
    sums_ref: Ref,
) -> None:
    """It also writes rowsum(dO ∘ O), for the other kernel."""
    (_, length, heads, group, size), dot = given.q.shape, Matmul.of(given.q.dtype)
    head, row, tile = program_index(heads, batch)
    first = (ceil_div(length * group, tiling.height) - 1 - tile) * tiling.height
    queries = Queries.of(given.q, mask, row, head, first, tiling.height)
    q, d_out, logsumexp = map(queries.load, (given.q, given.d_out, given.logsumexp))
    sums = jnp.sum(d_out.astype(jnp.float32) * queries.load(out_ref).astype(jnp.float32), axis=1)
    queries.store(sums_ref, sums)

    def visit(keys: Keys, dq: Array) -> Array:
        k = keys.load(given.k)
        weights = jnp.exp2(dot(q, k.T) * log2_scale(given.q) - logsumexp[:, None])
        d_scores = weights * (dot(d_out, keys.load(given.v).T) - sums[:, None])
        return dq + dot(jnp.where(keys.seen_by(queries, mask, 1), d_scores, 0).astype(k.dtype), k)

    dq = fold_keys(queries, mask, tiling.step, visit, jnp.zeros(q.shape, jnp.float32))
    queries.store(dq_ref, dq * size**-0.5)


def _attention_key_gradients(
    tiling: Tiling,
    batch: Index,
    given: Operands,
    mask: Mask,
    sums_ref: Ref,
    dk_ref: Ref,
    dv_ref: Ref,
) -> None:
    (_, length, heads, group, size), dot = given.q.shape, Matmul.of(given.q.dtype)
    kind, head, row, tile = program_index(2, heads, batch)
    keys = Keys(row, head, block(tile, tiling.height, given.k.shape[1]))
    start, stop = 0, length  # With a cache, any query may see these keys.
    if mask.last is None:
        start = keys.span.start
        stop = (
            length if mask.block_ends is None else jnp.minimum(mask.block_ends[row, tile], length)
        )

    def add_up(out_ref: Ref, of_keys: bool) -> None:
        k, v = keys.load(given.k), keys.load(given.v) if of_keys else None

        def visit(i: Array, total: Array) -> Array:
            queries = Queries.of(
                given.q, mask, row, head, start * group + i * tiling.step, tiling.step
            )
            q, d_out, logsumexp = map(queries.load, (given.q, given.d_out, given.logsumexp))
            weights = jnp.exp2(dot(k, q.T) * log2_scale(given.q) - logsumexp[None])
            if v is not None:
                weights *= dot(v, d_out.T) - queries.load(sums_ref)[None]
            weights = jnp.where(keys.seen_by(queries, mask, 0), weights, 0).astype(q.dtype)
            return total + dot(weights, q if of_keys else d_out)

        zeros = jnp.zeros((tiling.height, tile_size(out_ref.shape[3])), jnp.float32)
        total = lax.fori_loop(0, ceil_div((stop - start) * group, tiling.step), visit, zeros)
        total *= 1 / math.sqrt(size) if of_keys else 1
        store(out_ref, row, keys.span, head, channels_of(out_ref), value=total)

    lax.cond(kind == 0, partial(add_up, dk_ref, True), partial(add_up, dv_ref, False))
