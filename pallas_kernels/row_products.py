"""A few rows times several matrices, as a layer's projections are in decoding.

Reading the weights is all of the cost, and they are too few to hide any latency. So one launch
takes all the matrices, and a program starts many loads before it needs the first. An SM fetches a
whole cache line almost as fast as a part of one. Where the columns lie side by side, a program
therefore takes many, and if that leaves too few programs, only a split of the terms.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.sequences import flatten, unflatten
from pallas_kernels.common.tiles import (
    Span,
    block,
    ceil_div,
    load,
    load_float,
    program_index,
    store,
    sync_threads,
    tile_size,
)
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_SIDE = 64  # Of a tile of a plain matrix.
_DEPTH = 128  # Terms in a tile of a transposed one.
# For one matrix, and for several. Each has code of its own, which is slow to fetch if it is long.
_WARPS, _STAGES = (4, 8), (8, 5)


@dataclass(frozen=True)
class _Settings:
    widths: tuple[int, ...]  # A program's columns of each matrix.
    height: int = 1  # Its rows.
    splits: int = 1  # Programs among which the terms are split.

    def firsts(self, outputs: list[Ref]) -> list[int]:
        """The number of each matrix's first block of columns, and then that of all blocks."""
        counts = (ceil_div(y.shape[1], x) for x, y in zip(self.widths, outputs, strict=True))
        return list(accumulate(counts, initial=0))

    def on_block(
        self, number: Index, weights: list[Ref], outputs: list[Ref], visit: Callable[..., None]
    ) -> None:
        """Calls `visit(weight, output, width, first)` for the matrix that has this block."""
        firsts = self.firsts(outputs)
        for *own, first, stop in zip(
            weights, outputs, self.widths, firsts, firsts[1:], strict=False
        ):
            pl.when((first <= number) & (number < stop))(partial(visit, *own, first))


def forward(
    x: Array, *weights: Array | None, transposed: bool, card: Card
) -> tuple[Array | None, ...]:
    """Each matrix is `[D, N]`, or `[N, D]` if transposed. Those are read again for each row."""
    (rows,), given = flatten(x), [w for w in weights if w is not None]
    multiply = _times_transposed if transposed else _times_plain
    supply = iter(unflatten(len(x), *multiply(rows, given, card)))
    return tuple(None if w is None else next(supply) for w in weights)


def _times_transposed(x: Array, weights: list[Array], card: Card) -> list[Array]:
    width = 16 if sum(map(len, weights)) >= 32 * card.multiprocessors else 8
    settings = _Settings((width,) * len(weights))
    out = [Output((len(x), len(w)), x.dtype) for w in weights]
    programs = len(x) * settings.firsts(out)[-1]
    return launch(_row_products, settings, x, weights, out, programs=programs, warps=8)[-1]


def _times_plain(x: Array, weights: list[Array], card: Card) -> list[Array]:
    (count, terms), sizes = x.shape, [w.shape[1] for w in weights]
    # A tile that reaches past its matrix is read one element at a time.
    widths = tuple(max(min(size & -size, _SIDE), 16) for size in sizes)
    height, tiles = min(tile_size(count), _SIDE), ceil_div(terms, _SIDE)
    blocks = ceil_div(count, height) * sum(map(ceil_div, sizes, widths))
    most = min(card.multiprocessors // blocks, tiles // 2)
    splits = max((n for n in range(2, most + 1) if tiles % n == 0), default=1)
    stage = _SIDE * (height + _SIDE) * max(w.itemsize for w in (x, *weights))
    *_, outputs = launch(
        _few_row_products,
        _Settings(widths, height, splits),
        count,
        x,
        weights,
        [Output((splits * count, size), jnp.float32 if splits > 1 else x.dtype) for size in sizes],
        programs=blocks * splits,
        warps=_WARPS[len(weights) > 1],
        stages=min(card.shared_bytes // (2 * stage), _STAGES[len(weights) > 1]),
    )
    return [y.reshape(splits, count, -1).sum(0).astype(x.dtype) for y in outputs]


def _few_row_products(
    settings: _Settings, count: Index, x_ref: Ref, weights: list[Ref], outputs: list[Ref]
) -> None:
    height, depth, dot = settings.height, x_ref.shape[1], Matmul.of(x_ref.dtype)
    part, number, split = program_index(ceil_div(count, height), settings.firsts(outputs)[-1])
    rows = Span(part * height, height, count - part * height)
    own = ceil_div(depth, _SIDE) // settings.splits  # Tiles.

    def multiply(weight_ref: Ref, y_ref: Ref, width: int, first: int) -> None:
        columns = block(number - first, width, y_ref.shape[1])

        def add(i: Array, total: Array) -> Array:
            terms = block(split * own + i, _SIDE, depth)
            weight = load(weight_ref, terms, columns).astype(x_ref.dtype)
            return total + dot(load(x_ref, rows, terms), weight)

        total = lax.fori_loop(0, own, add, jnp.zeros((height, width), jnp.float32))
        store(y_ref, rows._replace(start=split * count + rows.start), columns, value=total)

    settings.on_block(number, weights, outputs, multiply)


def _row_products(settings: _Settings, x_ref: Ref, weights: list[Ref], outputs: list[Ref]) -> None:
    depth, (number, row) = x_ref.shape[1], program_index(settings.firsts(outputs)[-1])

    def multiply(weight_ref: Ref, y_ref: Ref, width: int, first: int) -> None:
        columns, unroll = block(number - first, width, y_ref.shape[1]), 256 // width

        def add_tiles(start: Index, count: int, total: Array) -> Array:
            spans = [block(start + i, _DEPTH, depth) for i in range(count)]
            tiles = [load(weight_ref, columns, terms) for terms in spans]
            sync_threads()  # With x at hand, the assembler would take one tile after another.
            for tile, terms in zip(tiles, spans, strict=True):
                total += tile.astype(jnp.float32) * load_float(x_ref, row, terms)[None]
            return total

        rounds, rest = divmod(ceil_div(depth, _DEPTH), unroll)
        total = jnp.zeros((width, _DEPTH), jnp.float32)
        if rounds:
            total = lax.fori_loop(0, rounds, lambda i, x: add_tiles(i * unroll, unroll, x), total)
        total = add_tiles(rounds * unroll, rest, total) if rest else total
        store(y_ref, row, columns, value=jnp.sum(total, axis=1))

    settings.on_block(number, weights, outputs, multiply)
