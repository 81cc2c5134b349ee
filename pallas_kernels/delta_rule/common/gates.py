"""Raw gates, which the kernels activate in float32. With `x = g + dt_bias` and `A = exp(a_log)`:

    log decay = −A · softplus(x),        or with a lower bound L < 0:        L · sigmoid(A · x)

The recurrent kernel and those for a decay per channel do so as they load g. One number for a head
is too little to matter for memory, and the chunked kernels have no registers to spare, so there a
small kernel runs first.
"""

import operator
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.common.activations import Divide, sigmoid, softplus
from pallas_kernels.common.row_tiles import RowTiles, own_rows, row_sums
from pallas_kernels.common.tiles import Span, block, ceil_div, load_float, store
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


class Gates(NamedTuple):
    """g for flat tokens, and its parameters if it is raw. Or the gradients of those."""

    g: Ref  # [tokens, Hv] or [tokens, Hv, K]
    a_log: Ref = None
    dt_bias: Ref = None

    @property
    def has_channels(self) -> bool:
        return len(self.g.shape) == 3

    def read(
        self, bound: float | None, tokens: Index, head: Index, keys: Span | None = None
    ) -> Activation:
        """Loads g, for these keys if it has channels, and activates it. Any index may be a span."""
        place = (head, keys) if self.has_channels else (head,)
        x = load_float(self.g, tokens, *place)
        if self.a_log is None:
            return Activation(x, jnp.ones_like(x), jnp.zeros_like(x))
        if self.dt_bias is not None:
            x += jnp.broadcast_to(load_float(self.dt_bias, *place), x.shape)
        rate = jnp.broadcast_to(jnp.exp(load_float(self.a_log, head)), x.shape)
        return Activation.at(x, rate, bound)


def activate_gates(raw: Gates, lower_bound: float | None) -> Gates:
    """Activates one gate for each head."""
    count, out = len(raw.g), Output(raw.g.shape, jnp.float32)
    *_, g = launch(
        _activate_gates,
        raw,
        lower_bound,
        count,
        out,
        programs=ceil_div(count, _HEIGHT),
        same_bits=True,
    )
    return Gates(g)


def raw_gradients(
    raw: Gates, lower_bound: float | None, dg: Array, batch: int, card: Card
) -> Gates:
    """The backward pass of `activate_gates`. The parameters' gradients are by row."""
    count, heads = dg.shape
    tiles = RowTiles.summing(batch, count // batch, _HEIGHT, card)
    sums = Output((programs := batch * tiles.programs, heads), jnp.float32)
    out = Gates(Output.like(raw.g), sums, sums)
    *_, out = launch(_activate_gates_backward, raw, lower_bound, tiles, dg, out, programs=programs)
    d_a_log = row_sums(out.a_log, batch)
    return Gates(out.g, d_a_log, None if raw.dt_bias is None else row_sums(out.dt_bias, batch))


def _head_blocks(ref: Ref) -> list[Span]:
    return [block(i, _WIDTH, ref.shape[1]) for i in range(ceil_div(ref.shape[1], _WIDTH))]


def _activate_gates(raw: Gates, lower_bound: float | None, count: Index, out: Ref) -> None:
    rows = own_rows(count, _HEIGHT)
    for heads in _head_blocks(out):
        store(out, rows, heads, value=raw.read(lower_bound, rows, heads).value)


def _activate_gates_backward(
    raw: Gates, lower_bound: float | None, tiles: RowTiles, dg_ref: Ref, out: Gates
) -> None:
    zeros = jnp.zeros((_HEIGHT, _WIDTH))

    def step(heads: Span, rows: Span, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        gate = raw.read(lower_bound, rows, heads)
        dx, d_rate = gate.pull_back(load_float(dg_ref, rows, heads))
        store(out.g, rows, heads, value=dx)
        return sums[0] + d_rate, sums[1] + dx

    for heads in _head_blocks(dg_ref):
        found = tiles.fold(_HEIGHT, partial(step, heads), (zeros, zeros))
        for ref, sums in zip((out.a_log, out.dt_bias), found, strict=True):
            store(ref, pl.program_id(0), heads, value=jnp.sum(sums, axis=0))
