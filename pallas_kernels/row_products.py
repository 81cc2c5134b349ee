"""One row times several matrices, as a layer's projections are when one sequence decodes.

Reading the weights is all of the cost, and they are too few to hide any latency. So one launch
takes all the matrices, and a program starts many loads before it needs the first. A SM
fetches a whole cache line almost as fast as a part of one. Where the columns lie side by side, a
program therefore takes many, and if that leaves too few programs, only a split of K.
"""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.row_tiles import row_sums
from pallas_kernels.common.sequences import flatten, unflatten
from pallas_kernels.common.tiles import (
    block,
    ceil_div,
    load,
    load_float,
    program_index,
    store,
    sync_threads,
)
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_WARPS = 8


@dataclass(frozen=True)
class _Settings:
    transposed: bool
    width: int  # A program's columns.
    depth: int  # Terms in a tile. Fewer than a program's threads do not pass through shared memory.
    unroll: int  # Tiles that are loaded at a time.
    splits: int = 1  # Programs among which K is split.


def forward(
    x: Array, *weights: Array | None, transposed: bool, card: Card
) -> tuple[Array | None, ...]:
    """Each matrix is `[D, N]`, or `[N, D]` if transposed."""
    (rows,), given = flatten(x), [w for w in weights if w is not None]
    sizes = [w.shape[not transposed] for w in given]
    settings = _choose_settings(rows.shape[1], sizes, transposed, card)
    count, is_split = len(rows) * settings.splits, settings.splits > 1
    out = [Output((count, size), jnp.float32 if is_split else x.dtype) for size in sizes]
    programs = count * sum(ceil_div(size, settings.width) for size in sizes)
    *_, outputs = launch(_row_products, settings, rows, given, out, programs=programs, warps=_WARPS)
    if is_split:
        outputs = [row_sums(y, len(rows)).astype(x.dtype) for y in outputs]
    supply = iter(unflatten(len(x), *outputs))
    return tuple(None if w is None else next(supply) for w in weights)


def _choose_settings(terms: int, sizes: list[int], transposed: bool, card: Card) -> _Settings:
    if transposed:
        width = 16 if sum(sizes) >= 32 * card.multiprocessors else 8
        return _Settings(True, width, 128, 256 // width)
    tiles, room = ceil_div(terms, 64), card.multiprocessors // sum(ceil_div(x, 64) for x in sizes)
    splits = max((n for n in range(2, min(room, tiles // 2) + 1) if tiles % n == 0), default=1)
    return _Settings(False, 64, 64, 16, splits)


def _row_products(settings: _Settings, x_ref: Ref, weights: list[Ref], outputs: list[Ref]) -> None:
    depth, transposed = x_ref.shape[1], settings.transposed
    firsts = list(accumulate((ceil_div(y.shape[1], settings.width) for y in outputs), initial=0))
    number, split, row = program_index(firsts[-1], settings.splits)
    own = ceil_div(depth, settings.depth) // settings.splits  # Tiles.

    def multiply(weight_ref: Ref, y_ref: Ref, first: int) -> None:
        columns = block(number - first, settings.width, y_ref.shape[1])

        def add_tiles(start: Index, count: int, total: Array) -> Array:
            spans = [block(split * own + start + i, settings.depth, depth) for i in range(count)]
            places = ((columns, x) if transposed else (x, columns) for x in spans)
            tiles = [load(weight_ref, *place) for place in places]
            sync_threads()  # With x at hand, the assembler would take one tile after another.
            for tile, terms in zip(tiles, spans, strict=True):
                x = jnp.expand_dims(load_float(x_ref, row, terms), int(not transposed))
                total += tile.astype(jnp.float32) * x
            return total

        def add_round(i: Array, total: Array) -> Array:
            return add_tiles(i * settings.unroll, settings.unroll, total)

        rounds, rest = divmod(own, settings.unroll)
        shape = (settings.width, settings.depth) if transposed else (settings.depth, settings.width)
        total = jnp.zeros(shape, jnp.float32)
        total = lax.fori_loop(0, rounds, add_round, total) if rounds else total
        total = add_tiles(rounds * settings.unroll, rest, total) if rest else total
        place = row * settings.splits + split
        store(y_ref, place, columns, value=jnp.sum(total, axis=int(transposed)))

    for weight_ref, y_ref, first, stop in zip(weights, outputs, firsts, firsts[1:], strict=False):
        pl.when((first <= number) & (number < stop))(partial(multiply, weight_ref, y_ref, first))
