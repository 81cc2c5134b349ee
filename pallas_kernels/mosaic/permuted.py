"""Permutes a tile's columns so that each thread holds eight contiguous elements.

The `wgmma` layout gives a thread every fourth pair of a row. Swapping pair j of vector p with pair
p of vector j makes those whole vectors of eight, for wide loads and stores. It is its own inverse.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.mosaic.layouts import MATRIX, SHARED_TILE, SIDE, TILE
from pallas_kernels.mosaic.moves import RUN, as_index, blank_run, is_inside
from pallas_kernels.mosaic.registers import Fragment, thread_number
from pallas_kernels.mosaic.uncached import load_words, store_words
from pallas_kernels.runtime.launch import Index, Ref
from pallas_kernels.runtime.mosaic import SCALAR, inline_ref


def load_permuted(tile_ref: Ref) -> Array:
    """Loads a tile from shared memory, and permutes it."""

    @plgpu.inline_mgpu(arg_types=(SHARED_TILE,), return_type=_tile_like(tile_ref))
    def load(_: object, ref: ir.Value) -> Fragment:
        places = ([as_index(row), as_index((run ^ (row & 7)) * RUN)] for row, run, _ in _runs())
        return _join([vector.load(blank_run(ref).type, ref, x, alignment=16) for x in places])

    return load(tile_ref)


def read_permuted(ref: Ref, corner: Sequence[Index], count: Index | None) -> Array:
    """Loads and permutes a tile of global memory, whose rows lie along the first axis.

    It is 0 from row `count` on, which is at least 1. With None, every row is the corner's.
    """
    scalars = [jnp.int32(x) for x in (*corner, SIDE if count is None else count)]
    types = inline_ref(written=False), [SCALAR] * len(scalars)

    @plgpu.inline_mgpu(arg_types=types, return_type=_tile_like(ref))
    def read(_: object, ref: ir.Value, scalars: list[Fragment]) -> Fragment:
        runs, blank = [], blank_run(ref)
        for row, run, _ in _runs():
            *place, rows = scalars
            place[-1] += run * RUN
            if count is not None:
                place[0] += row.min(rows - 1)
            indices = [as_index(x) for x in place]
            if count is None:
                runs.append(vector.load(blank.type, ref, indices, alignment=16))
                continue
            words = load_words(ref, indices, mgpu.utils.bitwidth(blank.type) // 32)
            exists, zero = (row < rows).registers.item(), mgpu.c(0, words[0].type)
            runs.append(_from_words([arith.select(exists, x, zero) for x in words], blank.type))
        return _join(runs)

    return read(ref, scalars)


def store_permuted(
    tile: Array, ref: Ref, corner: Sequence[Index], row_axis: int, count: Index | None = None
) -> None:
    """Permutes a tile's columns, and writes it, or its first rows, to global memory."""
    scalars = [jnp.int32(x) for x in (*corner, SIDE if count is None else count)]
    types = MATRIX, inline_ref(written=True), [SCALAR] * len(scalars)

    @plgpu.inline_mgpu(arg_types=types)
    def store(_: object, tile: Fragment, ref: ir.Value, scalars: list[Fragment]) -> None:
        (*place, rows), (row, run, _) = scalars, next(_runs())
        place[row_axis] += row
        place[-1] += run * RUN
        for (lower, half), (*_, own) in zip(_OWN, _runs(), strict=True):
            steps = [0] * len(place)
            steps[row_axis], steps[-1] = 8 * lower, 4 * RUN * half
            words = [word for pair in tile.registers.flat[own] for word in _words(pair)]
            where = is_inside(ref, place[-1] + steps[-1], row + 8 * lower < rows)
            store_words(ref, [as_index(x) for x in place], steps, words, where)

    store(tile.astype(ref.dtype), ref, scalars)


_OWN = list(itertools.product(range(2), range(2)))


def _runs() -> Iterator[tuple[Any, Any, slice]]:
    """A thread's rows and runs, and which of its pairs each run holds."""
    thread = thread_number(afresh=True)
    row = (thread >> 1 & 48) + (thread >> 2 & 7)
    for lower, half in _OWN:
        yield row + 8 * lower, (thread & 3) + 4 * half, slice(8 * half + lower, 8 * half + 8, 2)


def _join(runs: Sequence[ir.Value]) -> Any:
    """The tile that has these runs, in the order of `_runs`."""
    pairs = np.empty(MATRIX.to_mgpu().registers_shape(TILE), object)
    for (lower, half), run in zip(_OWN, runs, strict=True):
        words, kind = _words(run), ir.VectorType.get((2,), run.type.element_type)
        size = len(words) // 4
        for i in range(4):
            pairs.flat[8 * half + lower + 2 * i] = _from_words(words[size * i :][:size], kind)
    return mgpu.FragmentedArray(_registers=pairs, _layout=MATRIX.to_mgpu(), _is_signed=None)


def _words(values: Any) -> list[ir.Value]:
    count = mgpu.utils.bitwidth(values.type) // 32
    if count == 1:
        return [llvm.bitcast(ir.IntegerType.get_signless(32), values)]
    words = llvm.bitcast(ir.Type.parse(f"vector<{count}xi32>"), values)
    return [vector.extract(words, [], [i]) for i in range(count)]


def _from_words(words: Sequence[ir.Value], kind: ir.Type) -> Any:
    if len(words) == 1:
        return llvm.bitcast(kind, words[0])
    return llvm.bitcast(
        kind, vector.from_elements(ir.Type.parse(f"vector<{len(words)}xi32>"), words)
    )


def _tile_like(ref: Ref) -> Any:
    return plgpu.ShapeDtypeStruct(TILE, ref.dtype, layout=MATRIX)
