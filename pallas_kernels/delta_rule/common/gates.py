"""Raw gates, which the kernels activate in float32. With `x = g + dt_bias` and `A = exp(a_log)`:

    log decay = −A · softplus(x),        or with a lower bound L < 0:        L · sigmoid(A · x)

The recurrent kernel and those for a decay per channel do so as they load g. One number for a head
is too little to matter for memory, and the chunked kernels have no registers to spare, so there a
small kernel runs first.
"""

import operator
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.common.activations import Divide, sigmoid, softplus
from pallas_kernels.common.row_tiles import RowTiles, own_rows, row_sums
from pallas_kernels.common.tiles import Span, block, ceil_div, load_float, store
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_HEIGHT, _WIDTH = 16, 32  # Tokens and heads in a tile.


class Activation(NamedTuple):
    """A log decay, and its derivatives by x and by `a_log`."""

    value: Array
    slope: Array
    rate_slope: Array

    @classmethod
    def at(
        cls, x: Array, rate: Array, lower_bound: float | None, divide: Divide = operator.truediv
    ) -> "Activation":
        """`rate` is A."""
        if lower_bound is None:
            value = -rate * softplus(x, divide)
            return cls(value, -rate * sigmoid(x, divide), value)
        share = sigmoid(rate * x, divide)
        slope = lower_bound * rate * share * sigmoid(-rate * x, divide)
        return cls(lower_bound * share, slope, slope * x)

    def pull_back(self, dg: Array) -> tuple[Array, Array]:
        """The gradients of x and `a_log`. Where dg is 0, x may be infinite, or NaN as padding."""
        dx, d_rate = (jnp.where(dg == 0, 0.0, dg * x) for x in (self.slope, self.rate_slope))
        return dx, jnp.where(self.slope == 0, 0.0, d_rate)


def read_gate(
    tokens: Tokens, lower_bound: float | None, place: Any, head: Any, *channels: Span
) -> Activation:
    """Loads g at a token or a span of them, and activates it if it is raw."""
    x = load_float(tokens.g, place, head, *channels)
    if tokens.a_log is None:
        return Activation(x, jnp.ones_like(x), jnp.zeros_like(x))
    if tokens.dt_bias is not None:
        x += jnp.broadcast_to(load_float(tokens.dt_bias, head, *channels), x.shape)
    rate = jnp.broadcast_to(jnp.exp(load_float(tokens.a_log, head)), x.shape)
    return Activation.at(x, rate, lower_bound)


def activated(tokens: Tokens, lower_bound: float | None) -> Tokens:
    """Flat tokens whose gates for a head are no longer raw."""
    if tokens.a_log is None or tokens.has_channel_gates:
        return tokens
    count, heads = tokens.g.shape
    *_, g = launch(
        _activate_gates,
        *(_only_gates(tokens), lower_bound, count, Output((count, heads), jnp.float32)),
        programs=ceil_div(count, _HEIGHT),
    )
    return tokens._replace(g=g, a_log=None, dt_bias=None)


def raw_gradients(
    tokens: Tokens, lower_bound: float | None, dg: Array, batch: int, card: Card
) -> tuple[Array, Array | None, Array | None]:
    """From the gradient of `activated`'s g, those of the raw g and, by row, of its parameters."""
    if tokens.a_log is None:
        return dg, None, None
    count, heads = dg.shape
    tiles = RowTiles.summing(batch, count // batch, _HEIGHT, card)
    sums = Output((batch * tiles.programs, heads), jnp.float32)
    *_, (dx, d_a_log, d_bias) = launch(
        _activate_gates_backward,
        *(_only_gates(tokens), lower_bound, tiles, dg, (Output.like(tokens.g), sums, sums)),
        programs=batch * tiles.programs,
    )
    return dx, row_sums(d_a_log, batch), None if tokens.dt_bias is None else row_sums(d_bias, batch)


def _only_gates(tokens: Tokens) -> Tokens:
    return tokens._replace(q=None, k=None, v=None, beta=None)


def _head_blocks(ref: Ref) -> list[Span]:
    return [block(i, _WIDTH, ref.shape[1]) for i in range(ceil_div(ref.shape[1], _WIDTH))]


def _activate_gates(tokens: Tokens, lower_bound: float | None, count: Index, out: Ref) -> None:
    rows = own_rows(count, _HEIGHT)
    for heads in _head_blocks(out):
        store(out, rows, heads, value=read_gate(tokens, lower_bound, rows, heads).value)


def _activate_gates_backward(
    tokens: Tokens, lower_bound: float | None, tiles: RowTiles, dg_ref: Ref, out: tuple[Ref, ...]
) -> None:
    (dx_ref, *sum_refs), zeros = out, jnp.zeros((_HEIGHT, _WIDTH))

    def step(heads: Span, rows: Span, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        gate = read_gate(tokens, lower_bound, rows, heads)
        dx, d_rate = gate.pull_back(load_float(dg_ref, rows, heads))
        store(dx_ref, rows, heads, value=dx)
        return sums[0] + d_rate, sums[1] + dx

    for heads in _head_blocks(dg_ref):
        found = tiles.fold(_HEIGHT, partial(step, heads), (zeros, zeros))
        for ref, sums in zip(sum_refs, found, strict=True):
            store(ref, pl.program_id(0), heads, value=jnp.sum(sums, axis=0))
