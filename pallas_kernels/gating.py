"""The inputs of the delta rule, from a layer's projections.

    beta = beta_scale · sigmoid(b)          g = −exp(a_log) · softplus(a + dt_bias)
    q, k ← x · rsqrt(Σx² + 1e-6), once for each value head of x's key head

One kernel takes tiles of tokens × heads for the gates. Another takes q and k as rows of one head,
and is left out when they are None.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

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


class _Inputs(NamedTuple):
    """The gates' inputs, or their gradients."""

    b: Ref
    a: Ref
    a_log: Ref
    dt_bias: Ref


def forward(
    q: Ref, k: Ref, *arrays: Array, beta_scale: float, beta_dtype: DTypeLike, card: Card
) -> tuple[Array | None, ...]:
    batch, length, heads = (inputs := _Inputs(*arrays)).b.shape
    gates, count, inputs = _Gates(heads, beta_scale), batch * length, _flat(inputs)
    out = Output(inputs.b.shape, beta_dtype), Output(inputs.a.shape, jnp.float32)
    *_, out = launch(
        _gates, gates, count, inputs, out, programs=ceil_div(count, gates.height), same_bits=True
    )
    if q is None:
        return None, None, *unflatten(batch, *out)
    size, rows = q.shape[3], [x.reshape(-1, q.shape[3]) for x in (q, k)]
    count, programs = len(rows[0]), ceil_div(len(rows[0]), _head_rows(size))
    repeated = [Output((count, heads // q.shape[2], size), x.dtype) for x in rows]
    *_, found = launch(_normalize_and_repeat, count, rows, repeated, programs=programs)
    return *(x.reshape(batch, length, heads, size) for x in found), *unflatten(batch, *out)


def backward(
    q: Ref, k: Ref, *arrays: Ref, beta_scale: float, beta_dtype: DTypeLike, card: Card
) -> tuple[Array | None, ...]:
    *given, dq, dk, d_beta, dg = arrays
    batch, length, heads = dg.shape
    gates, inputs, dy = _Gates(heads, beta_scale), _flat(_Inputs(*given)), flatten(d_beta, dg)
    tiles = RowTiles.summing(batch, length, gates.height, card)
    sums = Output((programs := batch * tiles.programs, heads), jnp.float32)
    out = _Inputs(Output.like(inputs.b), Output.like(inputs.a), sums, sums)
    *_, out = launch(_gates_backward, gates, tiles, inputs, dy, out, programs=programs)
    d_parameters = row_sums(out.a_log, batch), row_sums(out.dt_bias, batch)
    of_gates = *unflatten(batch, out.b, out.a), *d_parameters
    if q is None:
        return None, None, *of_gates
    size, rows = q.shape[3], [x.reshape(-1, q.shape[3]) for x in (q, k)]
    count, programs = len(rows[0]), ceil_div(len(rows[0]), _head_rows(size))
    dy, dx = tuple(x.reshape(count, -1, size) for x in (dq, dk)), list(map(Output.like, rows))
    *_, found = launch(_normalize_and_repeat_backward, count, rows, dy, dx, programs=programs)
    return *(x.reshape(q.shape) for x in found), *of_gates


def _flat(inputs: _Inputs) -> _Inputs:
    b, a = flatten(inputs.b, inputs.a)
    return inputs._replace(b=b, a=a)


def _gate_terms(inputs: _Inputs, tokens: Span, heads: Span) -> tuple[Array, Array, Array]:
    """sigmoid(b), a + dt_bias and −exp(a_log)."""
    shifted = load_float(inputs.a, tokens, heads) + load_float(inputs.dt_bias, heads)[None, :]
    rate = -jnp.exp(load_float(inputs.a_log, heads))[None, :]
    return sigmoid(load_float(inputs.b, tokens, heads)), shifted, rate


def _gates(gates: _Gates, count: Index, inputs: _Inputs, out: tuple[Ref, Ref]) -> None:
    tokens, heads = own_rows(count, gates.height), whole_row(gates.heads)
    strength, shifted, rate = _gate_terms(inputs, tokens, heads)
    beta_ref, g_ref = out
    store(beta_ref, tokens, heads, value=gates.beta_scale * strength)
    store(g_ref, tokens, heads, value=rate * softplus(shifted))


def _gates_backward(
    gates: _Gates, tiles: RowTiles, inputs: _Inputs, cotangents: tuple[Ref, Ref], out: _Inputs
) -> None:
    heads = whole_row(gates.heads)

    def step(tokens: Span, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        strength, shifted, rate = _gate_terms(inputs, tokens, heads)
        d_beta, dg = (load_float(ref, tokens, heads) for ref in cotangents)
        da = dg * rate * sigmoid(shifted)
        store(out.b, tokens, heads, value=d_beta * gates.beta_scale * strength * (1 - strength))
        store(out.a, tokens, heads, value=da)
        return sums[0] + dg * rate * softplus(shifted), sums[1] + da

    zeros = jnp.zeros((gates.height, heads.size))
    found = tiles.fold(gates.height, step, (zeros, zeros))
    for ref, sums in zip((out.a_log, out.dt_bias), found, strict=True):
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
    count: Index, inputs: list[Ref], cotangents: tuple[Ref, ...], outputs: list[Ref]
) -> None:
    for x_ref, dy_ref, dx_ref in zip(inputs, cotangents, outputs, strict=True):
        rows, columns, unit, scale = _unit_rows(x_ref, count)
        dy = sum(load_float(dy_ref, rows, member, columns) for member in range(dy_ref.shape[1]))
        along = jnp.sum(dy * unit, axis=1, keepdims=True)
        store(dx_ref, rows, columns, value=scale * (dy - unit * along))
