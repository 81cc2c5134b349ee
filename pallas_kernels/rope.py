"""The split of a projection into q, k and v, with an RMS norm and a rotation of q and k.

    n = x · rsqrt(mean(x²) + eps)          z = (weight_offset + weight) · n + bias
    y₁ = z₁·cos − z₂·sin                   y₂ = z₂·cos + z₁·sin

    dz = dy rotated back                   dn = (weight_offset + weight) · dz
    dx = rsqrt(mean(x²) + eps) · (dn − n · mean(dn · n))

A row is one head of one token, and a tile holds consecutive rows of q, of k or of v, across tokens.
So no head count leaves a tile partly empty. Triton cannot slice a tile, so a row is held in parts:
the pairs' first members, their second members, and the channels that do not rotate, if any.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.gather import gather, gather_float, scatter
from pallas_kernels.common.row_tiles import RowTiles, row_sums, tile_height, whole_row
from pallas_kernels.common.tiles import Span, ceil_div, div, iota, load, load_float, store
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

LARGEST_HEAD = 4096

_Carry = TypeVar("_Carry")
_Parts = list[Array]


@dataclass(frozen=True)
class _Settings:
    height: int
    head_size: int
    rotary_dim: int
    num_q_heads: int
    num_kv_heads: int
    eps: float
    weight_offset: float
    interleaved: bool

    @property
    def heads(self) -> tuple[int, int, int]:
        return self.num_q_heads, self.num_kv_heads, self.num_kv_heads

    def read(self, fetch: Callable[[Span], Array]) -> _Parts:
        """The parts of the rows whose channels `fetch` loads."""
        rotary, rest = self._spans()
        parts = [fetch(span) for span in rotary]
        if self.interleaved:  # One dense load, since two strided ones would not be vectorised.
            pairs = parts[0].reshape(*parts[0].shape[:-1], -1, 2)
            parts = [x.reshape(pairs.shape[:-1]) for x in jnp.split(pairs, 2, axis=-1)]
        return parts + [fetch(span) for span in rest]

    def write(self, put: Callable[..., None], parts: _Parts) -> None:
        rotary, rest = self._spans()
        if self.interleaved:
            pairs = jnp.concatenate([x[..., None] for x in parts[:2]], axis=-1)
            parts = [pairs.reshape(*pairs.shape[:-2], -1), *parts[2:]]
        for span, part in zip(rotary + rest, parts, strict=True):
            put(span, value=part)

    def _spans(self) -> tuple[list[Span], list[Span]]:
        rotary, rest = self.rotary_dim, self.head_size - self.rotary_dim
        return (
            [whole_row(rotary)] if self.interleaved else _halves(rotary),
            [whole_row(rest)._replace(start=rotary)] if rest else [],
        )


class _Inputs(NamedTuple):
    qkv: Ref
    weights: tuple[Ref | None, Ref | None]
    biases: tuple[Ref | None, Ref | None]
    cache: Ref
    positions: Ref
    cache_rows: Index


class _Tile(NamedTuple):
    """Rows of q, k or v, with each one's token and its row of qkv."""

    rows: Span
    tokens: Array
    sources: Array

    @classmethod
    def of(cls, settings: _Settings, which: int, rows: Span) -> "_Tile":
        heads, numbers = settings.heads, rows.start + iota((rows.size,), 0)
        tokens = div(numbers, heads[which])
        others = sum(heads) - heads[which]
        return cls(rows, tokens, numbers + tokens * others + sum(heads[:which]))


class _Arguments(NamedTuple):
    qkv: Array
    q_weight: Array | None
    k_weight: Array | None
    q_bias: Array | None
    k_bias: Array | None
    cache: Array
    positions: Array


def forward(*arrays: Ref, card: Card, **options: Any) -> tuple[Array, ...]:
    batch, length, _ = (given := _Arguments(*arrays)).qkv.shape
    (settings, inputs), tokens = _prepare(given, 4096, **options), batch * length
    out = [Output((tokens * x, settings.head_size), given.qkv.dtype) for x in settings.heads]
    programs = sum(ceil_div(tokens * heads, settings.height) for heads in settings.heads)
    *_, results = launch(_split_norm_rope, settings, tokens, inputs, out, programs=programs)
    return tuple(x.reshape(batch, length, -1) for x in results)


def backward(*operands: Ref, card: Card, **options: Any) -> tuple[Array | None, ...]:
    *arrays, dq, dk, dv = operands
    batch, length, _ = (given := _Arguments(*arrays)).qkv.shape
    settings, inputs = _prepare(given, 2048, **options)
    tokens = RowTiles.summing(batch, length, ceil_div(settings.height, settings.num_q_heads), card)
    partial_sums = Output((programs := batch * tokens.programs, settings.head_size), jnp.float32)
    dy, dx = [x.reshape(-1, settings.head_size) for x in (dq, dk, dv)], Output.like(inputs.qkv)
    sums = [x if x is None else partial_sums for x in inputs.weights + inputs.biases]
    *_, d_qkv, found = launch(
        _split_norm_rope_backward, settings, tokens, inputs, dy, dx, sums, programs=programs
    )
    return d_qkv.reshape(given.qkv.shape), *(x if x is None else row_sums(x, batch) for x in found)


def _prepare(given: _Arguments, elements: int, **options: Any) -> tuple[_Settings, _Inputs]:
    """For tiles of about so many elements."""
    size = given.qkv.shape[2] // (options["num_q_heads"] + 2 * options["num_kv_heads"])
    qkv, positions, cache = given.qkv.reshape(-1, size), given.positions.reshape(-1), given.cache
    weights, biases = (given.q_weight, given.k_weight), (given.q_bias, given.k_bias)
    settings = _Settings(tile_height(size, elements), size, cache.shape[1], **options)
    return settings, _Inputs(qkv, weights, biases, cache, positions, len(cache))


def _split_norm_rope(settings: _Settings, tokens: Index, inputs: _Inputs, out: list[Ref]) -> None:
    def run(which: int, first: Array, count: Index) -> None:
        tile = _Tile.of(settings, which, Span(first, settings.height, count - first))
        if which == 2:
            columns = whole_row(settings.head_size)
            v = gather(inputs.qkv, tile.sources, columns, where=tile.rows.exists())
            store(out[2], tile.rows, columns, value=v)
            return
        x = settings.read(partial(gather_float, inputs.qkv, tile.sources, where=tile.rows.exists()))
        cos, sin, cached = _angles(settings, inputs, tile)
        if inputs.weights[which] is not None:
            scale, weight = _inverse_rms(settings, x), _weight(settings, inputs, which)
            x = [part * scale * w for part, w in zip(x, weight, strict=True)]
        if inputs.biases[which] is not None:
            bias = _parameter(settings, inputs.biases[which])
            x = [part + b for part, b in zip(x, bias, strict=True)]
        y = [jnp.where(cached[:, None], part, jnp.nan) for part in _rotate(x, cos, sin)]
        settings.write(partial(store, out[which], tile.rows), y)

    number = pl.program_id(0)
    for which, heads in enumerate(settings.heads):
        tiles = ceil_div(tokens * heads, settings.height)
        is_mine = (number >= 0) & (number < tiles)
        pl.when(is_mine)(partial(run, which, number * settings.height, tokens * heads))
        number -= tiles


def _split_norm_rope_backward(
    settings: _Settings,
    tokens: RowTiles,
    inputs: _Inputs,
    cotangents: list[Ref],
    d_qkv_ref: Ref,
    sum_refs: list[Ref | None],
) -> None:
    def fold(which: int, step: Callable[[Span, _Carry], _Carry], carry: _Carry) -> _Carry:
        heads = settings.heads[which]
        rows = RowTiles(tokens.rows * heads, tokens.share * heads)
        return rows.fold(settings.height, step, carry)

    def rotate_back(which: int, rows: Span, sums: tuple[_Parts, _Parts]) -> tuple[_Parts, _Parts]:
        tile, (d_weight, d_bias) = _Tile.of(settings, which, rows), sums
        dy = settings.read(partial(load_float, cotangents[which], rows))
        cos, sin, cached = _angles(settings, inputs, tile)
        dx = dz = [jnp.where(cached[:, None], part, 0.0) for part in _rotate(dy, cos, -sin)]
        if inputs.weights[which] is not None:
            x = settings.read(partial(gather_float, inputs.qkv, tile.sources, where=rows.exists()))
            # With eps = 0, the rows past the end would be NaN.
            scale = jnp.where(rows.exists()[:, None], _inverse_rms(settings, x), 0.0)
            n, dn = [part * scale for part in x], _times(dz, _weight(settings, inputs, which))
            along = _mean(settings, _times(dn, n))
            dx = [scale * (d - part * along) for d, part in zip(dn, n, strict=True)]
            d_weight = list(map(jnp.add, d_weight, _times(dz, n)))
        settings.write(partial(scatter, d_qkv_ref, tile.sources, where=rows.exists()), dx)
        return d_weight, list(map(jnp.add, d_bias, dz))

    def copy(rows: Span, _: None) -> None:
        sources, columns = _Tile.of(settings, 2, rows).sources, whole_row(settings.head_size)
        dv = load(cotangents[2], rows, columns)
        scatter(d_qkv_ref, sources, columns, value=dv, where=rows.exists())

    zeros = settings.read(lambda span: jnp.zeros((settings.height, span.size)))
    for which in range(2):
        sums = fold(which, partial(rotate_back, which), (zeros, zeros))
        for ref, parts in zip(sum_refs[which::2], sums, strict=True):
            if ref is not None:
                totals = [jnp.sum(part, axis=0) for part in parts]
                settings.write(partial(store, ref, pl.program_id(0)), totals)
    fold(2, copy, None)


def _halves(width: int) -> list[Span]:
    return [whole_row(width // 2)._replace(start=start) for start in (0, width // 2)]


def _angles(settings: _Settings, inputs: _Inputs, tile: _Tile) -> tuple[Array, Array, Array]:
    """Each row's cosines and sines, and whether the cache has them."""
    positions = gather(inputs.positions, tile.tokens, where=tile.rows.exists())
    cached = (positions >= 0) & (positions < inputs.cache_rows)
    cos, sin = (
        gather_float(inputs.cache, positions, half, where=cached)
        for half in _halves(settings.rotary_dim)
    )
    return cos, sin, cached


def _rotate(z: _Parts, cos: Array, sin: Array) -> _Parts:
    return [z[0] * cos - z[1] * sin, z[1] * cos + z[0] * sin, *z[2:]]


def _parameter(settings: _Settings, ref: Ref) -> _Parts:
    return settings.read(lambda span: load_float(ref, span)[None, :])


def _weight(settings: _Settings, inputs: _Inputs, which: int) -> _Parts:
    return [settings.weight_offset + w for w in _parameter(settings, inputs.weights[which])]


def _times(a: _Parts, b: _Parts) -> _Parts:
    return list(map(jnp.multiply, a, b))


def _mean(settings: _Settings, x: _Parts) -> Array:
    total = sum(jnp.sum(part, axis=1, keepdims=True) for part in (x[0] + x[1], *x[2:]))
    return jnp.multiply(total, 1 / settings.head_size)


def _inverse_rms(settings: _Settings, x: _Parts) -> Array:
    return lax.rsqrt(_mean(settings, _times(x, x)) + settings.eps)
