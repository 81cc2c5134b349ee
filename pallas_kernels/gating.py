"""The inputs of the delta rule, from a layer's projections.

    beta = beta_scale · sigmoid(b)          g = −exp(a_log) · softplus(a + dt_bias)
    q, k ← x · rsqrt(Σx² + 1e-6), once for each value head of x's key head

One kernel takes tiles of tokens × heads for the gates. Another takes q and k as rows of one head,
and is left out when they are None.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.activations import sigmoid, softplus
from pallas_kernels.common.row_tiles import RowTiles, own_rows, row_sums, tile_height, whole_row
from pallas_kernels.common.sequences import flatten, unflatten
from pallas_kernels.common.tiles import Span, ceil_div, load_float, store
from pallas_kernels.delta_rule.common.numerics import NORM_EPSILON
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

LARGEST_WIDTH = 4096


@dataclass(frozen=True)
class _Gates:
    heads: int
    beta_scale: float

    @property
    def height(self) -> int:
        return tile_height(self.heads, 512)


def forward(
    q: Array | None,
    k: Array | None,
    b: Array,
    a: Array,
    a_log: Array,
    dt_bias: Array,
    *,
    beta_scale: float,
    beta_dtype: Any,
    card: Card,
) -> tuple[Array | None, ...]:
    batch, length, heads = b.shape
    gates = _Gates(heads, beta_scale)
    b, a = flatten(b, a)
    *_, (beta, g) = launch(
        _gates,
        gates,
        batch * length,
        (b, a, a_log, dt_bias),
        (Output(b.shape, beta_dtype), Output(a.shape, jnp.float32)),
        programs=ceil_div(batch * length, gates.height),
    )
    if q is None or k is None:
        return None, None, *unflatten(batch, beta, g)
    size = q.shape[3]
    rows = [x.reshape(-1, size) for x in (q, k)]
    *_, repeated = launch(
        _normalize_and_repeat,
        len(rows[0]),
        rows,
        [Output((len(x), heads // q.shape[2], size), x.dtype) for x in rows],
        programs=ceil_div(len(rows[0]), _head_rows(size)),
    )
    return *(x.reshape(batch, length, heads, size) for x in repeated), *unflatten(batch, beta, g)


def backward(
    q: Array | None,
    k: Array | None,
    b: Array,
    a: Array,
    a_log: Array,
    dt_bias: Array,
    dq: Any,
    dk: Any,
    d_beta: Array,
    dg: Array,
    *,
    beta_scale: float,
    beta_dtype: Any,
    card: Card,
) -> tuple[Array | None, ...]:
    batch, length, heads = b.shape
    gates = _Gates(heads, beta_scale)
    tiles = RowTiles.summing(batch, length, gates.height, card)
    b, a, d_beta, dg = flatten(b, a, d_beta, dg)
    partial_sums = Output((batch * tiles.programs, heads), jnp.float32)
    *_, (db, da, *sums) = launch(
        _gates_backward,
        gates,
        tiles,
        (b, a, a_log, dt_bias),
        (d_beta, dg),
        (Output.like(b), Output.like(a), partial_sums, partial_sums),
        programs=batch * tiles.programs,
    )
    of_gates = *unflatten(batch, db, da), *(row_sums(x, batch) for x in sums)
    if q is None or k is None:
        return None, None, *of_gates
    size = q.shape[3]
    rows = [x.reshape(-1, size) for x in (q, k)]
    *_, gradients = launch(
        _normalize_and_repeat_backward,
        len(rows[0]),
        rows,
        [x.reshape(len(rows[0]), -1, size) for x in (dq, dk)],
        [Output.like(x) for x in rows],
        programs=ceil_div(len(rows[0]), _head_rows(size)),
    )
    return *(x.reshape(q.shape) for x in gradients), *of_gates


def _gate_terms(inputs: tuple[Ref, ...], tokens: Span, heads: Span) -> tuple[Array, Array, Array]:
    """sigmoid(b), a + dt_bias and −exp(a_log)."""
    b_ref, a_ref, a_log_ref, dt_bias_ref = inputs
    shifted = load_float(a_ref, tokens, heads) + load_float(dt_bias_ref, heads)[None, :]
    rate = -jnp.exp(load_float(a_log_ref, heads))[None, :]
    return sigmoid(load_float(b_ref, tokens, heads)), shifted, rate


def _gates(gates: _Gates, count: Index, inputs: tuple[Ref, ...], out: tuple[Ref, Ref]) -> None:
    tokens, heads = own_rows(count, gates.height), whole_row(gates.heads)
    strength, shifted, rate = _gate_terms(inputs, tokens, heads)
    store(out[0], tokens, heads, value=gates.beta_scale * strength)
    store(out[1], tokens, heads, value=rate * softplus(shifted))


def _gates_backward(
    gates: _Gates,
    tiles: RowTiles,
    inputs: tuple[Ref, ...],
    cotangents: tuple[Ref, Ref],
    out: tuple[Ref, ...],
) -> None:
    heads = whole_row(gates.heads)
    db_ref, da_ref, *sum_refs = out

    def step(tokens: Span, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        strength, shifted, rate = _gate_terms(inputs, tokens, heads)
        d_beta, dg = (load_float(ref, tokens, heads) for ref in cotangents)
        da = dg * rate * sigmoid(shifted)
        store(db_ref, tokens, heads, value=d_beta * gates.beta_scale * strength * (1 - strength))
        store(da_ref, tokens, heads, value=da)
        return sums[0] + dg * rate * softplus(shifted), sums[1] + da

    zeros = jnp.zeros((gates.height, heads.size))
    for ref, sums in zip(sum_refs, tiles.fold(gates.height, step, (zeros, zeros)), strict=True):
        store(ref, pl.program_id(0), heads, value=jnp.sum(sums, axis=0))


def _head_rows(size: int) -> int:
    return tile_height(size, 2048)


def _unit_rows(ref: Ref, count: Index) -> tuple[Span, Span, Array, Array]:
    """This program's rows and columns, its rows normalised, and what they were multiplied by."""
    rows, columns = own_rows(count, _head_rows(ref.shape[1])), whole_row(ref.shape[1])
    x = load_float(ref, rows, columns)
    scale = lax.rsqrt(jnp.sum(x * x, axis=1, keepdims=True) + NORM_EPSILON)
    return rows, columns, x * scale, scale


def _normalize_and_repeat(count: Index, inputs: list[Ref], outputs: list[Ref]) -> None:
    for x_ref, y_ref in zip(inputs, outputs, strict=True):
        rows, columns, unit, _ = _unit_rows(x_ref, count)
        for member in range(y_ref.shape[1]):
            store(y_ref, rows, member, columns, value=unit)


def _normalize_and_repeat_backward(
    count: Index, inputs: list[Ref], cotangents: list[Ref], outputs: list[Ref]
) -> None:
    for x_ref, dy_ref, dx_ref in zip(inputs, cotangents, outputs, strict=True):
        rows, columns, unit, scale = _unit_rows(x_ref, count)
        dy = sum(load_float(dy_ref, rows, member, columns) for member in range(dy_ref.shape[1]))
        along = jnp.sum(dy * unit, axis=1, keepdims=True)
        store(dx_ref, rows, columns, value=scale * (dy - unit * along))
