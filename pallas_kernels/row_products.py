"""One row times several matrices, as a layer's projections are when one sequence decodes.

Reading the weights is all of the cost, and they are too few to hide any latency. So one launch
takes all the matrices, a program takes only a few columns of one, and it starts many loads before
it needs the first.
"""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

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

# Terms in a tile. Triton loads a vector that is shorter than a program straight into the threads
# that use it. A longer one passes through shared memory, and the loads after it wait.
_DEPTH = 128
_WARPS = 8


@dataclass(frozen=True)
class _Settings:
    transposed: bool
    width: int  # A program's columns.
    unroll: int  # Tiles that are loaded at a time.


def forward(
    x: Array, *weights: Array | None, transposed: bool, card: Card
) -> tuple[Array | None, ...]:
    """Each matrix is `[D, N]`, or `[N, D]` if transposed."""
    (rows,), given = flatten(x), [w for w in weights if w is not None]
    sizes = [w.shape[not transposed] for w in given]
    settings = _choose_settings(sum(sizes), transposed, card)
    *_, outputs = launch(
        _row_products,
        *(settings, rows, given),
        [Output((len(rows), size), x.dtype) for size in sizes],
        programs=len(rows) * sum(ceil_div(size, settings.width) for size in sizes),
        warps=_WARPS,
    )
    supply = iter(unflatten(len(x), *outputs))
    return tuple(None if w is None else next(supply) for w in weights)


def _choose_settings(columns: int, transposed: bool, card: Card) -> _Settings:
    width = 32 if columns >= 64 * card.multiprocessors and not transposed else 16
    return _Settings(transposed, width, 256 // width)


def _row_products(settings: _Settings, x_ref: Ref, weights: list[Ref], outputs: list[Ref]) -> None:
    depth, transposed = x_ref.shape[1], settings.transposed
    firsts = list(accumulate((ceil_div(y.shape[1], settings.width) for y in outputs), initial=0))
    number, row = program_index(firsts[-1])

    def multiply(weight_ref: Ref, y_ref: Ref, first: int) -> None:
        columns = block(number - first, settings.width, y_ref.shape[1])

        def add_tiles(start: Index, count: int, total: Array) -> Array:
            spans = [block(start + i, _DEPTH, depth) for i in range(count)]
            places = ((columns, x) if transposed else (x, columns) for x in spans)
            tiles = [load(weight_ref, *place) for place in places]
            sync_threads()  # With x at hand, the assembler would take one tile after another.
            for tile, terms in zip(tiles, spans, strict=True):
                x = jnp.expand_dims(load_float(x_ref, row, terms), int(not transposed))
                total += tile.astype(jnp.float32) * x
            return total

        def add_round(i: Array, total: Array) -> Array:
            return add_tiles(i * settings.unroll, settings.unroll, total)

        rounds, rest = divmod(ceil_div(depth, _DEPTH), settings.unroll)
        shape = (settings.width, _DEPTH) if transposed else (_DEPTH, settings.width)
        total = jnp.zeros(shape, jnp.float32)
        total = lax.fori_loop(0, rounds, add_round, total) if rounds else total
        total = add_tiles(rounds * settings.unroll, rest, total)
        store(y_ref, row, columns, value=jnp.sum(total, axis=int(transposed)))

    for weight_ref, y_ref, first, stop in zip(weights, outputs, firsts, firsts[1:], strict=False):
        pl.when((first <= number) & (number < stop))(partial(multiply, weight_ref, y_ref, first))
