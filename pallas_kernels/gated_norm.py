"""The gated RMS norm.

    n = x · rsqrt(mean(x²) + eps)          y = weight · n · f(z)

    dn = dy · weight · f(z)                dx = rsqrt(mean(x²) + eps) · (dn − n · mean(dn · n))

A tile holds whole rows, so each array is read or written once. Arrays come as `[B, rows, D]`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.activations import activate
from pallas_kernels.common.row_tiles import RowTiles, own_rows, row_sums, tile_height, whole_row
from pallas_kernels.common.sequences import flatten, unflatten
from pallas_kernels.common.tiles import Span, ceil_div, load_float, store
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

LARGEST_WIDTH = 16384


@dataclass(frozen=True)
class _Settings:
    width: int
    height: int
    eps: float
    activation: str

    @property
    def warps(self) -> int:
        return min(max(4, self.height * pl.next_power_of_2(self.width) // 1024), 16)


class _Arrays(NamedTuple):
    """The inputs, or their gradients."""

    x: Ref
    z: Ref
    weight: Ref | None


def forward(
    x: Array, z: Array, weight: Array | None, *, eps: float, activation: str, card: Card
) -> tuple[Array]:
    batch, rows, width = x.shape
    settings = _Settings(width, tile_height(width, 2048), eps, activation)
    x, z = flatten(x, z)
    inputs, count, out = _Arrays(x, z, weight), batch * rows, Output.like(x)
    programs, warps = ceil_div(count, settings.height), settings.warps
    *_, y = launch(
        _gated_norm, settings, count, inputs, out, programs=programs, warps=warps, same_bits=True
    )
    return unflatten(batch, y)


def backward(
    x: Array, z: Array, weight: Array | None, dy: Array, *, eps: float, activation: str, card: Card
) -> tuple[Array | None, ...]:
    batch, rows, width = x.shape
    settings = _Settings(width, tile_height(width, 1024), eps, activation)
    tiles = RowTiles.summing(batch, rows, settings.height, card)
    x, z, dy = flatten(x, z, dy)
    partial_sums = None if weight is None else Output((batch * tiles.programs, width), jnp.float32)
    inputs, out = _Arrays(x, z, weight), _Arrays(Output.like(x), Output.like(z), partial_sums)
    programs, warps = batch * tiles.programs, settings.warps
    *_, (dx, dz, d_weight) = launch(
        _gated_norm_backward, settings, tiles, inputs, dy, out, programs=programs, warps=warps
    )
    return *unflatten(batch, dx, dz), None if weight is None else row_sums(d_weight, batch)


def _gated_norm(settings: _Settings, count: Index, inputs: _Arrays, y_ref: Ref) -> None:
    rows, columns = own_rows(count, settings.height), whole_row(settings.width)
    x, z = load_float(inputs.x, rows, columns), load_float(inputs.z, rows, columns)
    y = x * _inverse_rms(settings, x) * _weight(inputs.weight, columns)
    store(y_ref, rows, columns, value=y * activate(settings.activation, z)[0])


def _gated_norm_backward(
    settings: _Settings, tiles: RowTiles, inputs: _Arrays, dy_ref: Ref, out: _Arrays
) -> None:
    columns = whole_row(settings.width)
    weight = _weight(inputs.weight, columns)

    def step(rows: Span, d_weight: Array) -> Array:
        x, z, dy = (load_float(ref, rows, columns) for ref in (inputs.x, inputs.z, dy_ref))
        gate, slope = activate(settings.activation, z)
        scale = _inverse_rms(settings, x)
        n, dn = x * scale, dy * weight * gate
        along = jnp.sum(dn * n, axis=1, keepdims=True) / settings.width
        store(out.x, rows, columns, value=scale * (dn - n * along))
        store(out.z, rows, columns, value=dy * weight * n * slope)
        # With eps = 0, the rows past the end are NaN.
        return d_weight + jnp.where(rows.exists()[:, None], dy * n * gate, 0.0)

    d_weight = tiles.fold(settings.height, step, jnp.zeros((settings.height, columns.size)))
    if out.weight is not None:
        store(out.weight, pl.program_id(0), columns, value=jnp.sum(d_weight, axis=0))


def _inverse_rms(settings: _Settings, x: Array) -> Array:
    return lax.rsqrt(jnp.sum(x * x, axis=1, keepdims=True) / settings.width + settings.eps)


def _weight(ref: Ref | None, columns: Span) -> Array | float:
    return 1.0 if ref is None else load_float(ref, columns)[None, :]
