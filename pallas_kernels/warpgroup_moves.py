"""Moves of a warpgroup's data that Pallas lacks: strided, transposed, or of a tile's first rows.

They are written for a single thread, in Mosaic's own, lower interface. Tiles in shared memory come
as the second view of `copied_tiles`: rows of eight 16-byte runs, of which run c of row r lies in
place `c ^ r % 8`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from pallas_kernels import compat
from pallas_kernels.launch import Index, Ref
from pallas_kernels.warpgroup import MATRIX, ROWS, SIDE, SWIZZLE

_SCALAR = plgpu.Layout.WG_SPLAT(())
_SHARED_TILE = plgpu.RefType((SWIZZLE,))
_RUN = 8  # Elements.


def thread_number() -> Any:
    return mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=True) & 127


def store_transposed(tile_ref: Ref, tile: Array) -> None:
    @plgpu.inline_mgpu(arg_types=(_SHARED_TILE, MATRIX))
    def store(_: Any, ref: Any, tile: Any) -> None:
        thread = thread_number()
        row, run = (thread & 7) + (thread >> 1 & 8), (thread >> 4 & 6) + (thread >> 3 & 1)
        offset = 2 * (row * SIDE + (run ^ (thread & 7)) * _RUN)
        start = llvm.ptrtoint(thread.mlir_dtype, mgpu.utils.memref_ptr(ref))
        address = arith.addi(start, offset.registers.item())
        packed = [llvm.bitcast(thread.mlir_dtype, x) for x in tile.registers.flat]
        for block in range(4):
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"),
                [address, *packed[4 * block : 4 * block + 4]],
                "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 "
                f"[$0 + {2 * 16 * SIDE * block}], {{$1, $2, $3, $4}};",
                "r,r,r,r,r,~{memory}",
                has_side_effects=True,
            )

    store(tile_ref, tile)


def clear_rows(tile_ref: Ref, first: Index) -> None:
    """Sets a tile to 0 from a row on."""

    @plgpu.inline_mgpu(arg_types=(_SHARED_TILE, _SCALAR))
    def clear(_: Any, ref: Any, first: Any) -> None:
        for row, run in _own_runs():
            with mgpu.when((row >= first).registers.item()):
                vector.store(_blank_run(ref), ref, [_index(row), _index(run * _RUN)], alignment=16)

    clear(tile_ref, jnp.int32(first))


def copy_rows(tile_ref: Ref | None, ref: Ref, corner: Sequence[Index], count: Index) -> None:
    """Writes a tile's first rows, or zeros, to `[tokens, heads, channels]` in global memory."""
    tiles = [] if tile_ref is None else [tile_ref]
    scalars = [jnp.int32(x) for x in (*corner, count)]

    @plgpu.inline_mgpu(arg_types=([_SHARED_TILE] * len(tiles), plgpu.RefType(), [_SCALAR] * 4))
    def copy(_: Any, tiles: Any, ref: Any, scalars: Any) -> None:
        token, head, channel, count = scalars
        for row, run in _own_runs():
            with mgpu.when((row < count).registers.item()):
                values = _blank_run(ref)
                for tile in tiles:
                    place = [_index(row), _index((run ^ (row & 7)) * _RUN)]
                    values = vector.load(values.type, tile, place, alignment=16)
                place = [_index(x) for x in (token + row, head, channel + run * _RUN)]
                vector.store(values, ref, place, alignment=16)

    copy(tiles, ref, scalars)


def _own_runs() -> Iterator[tuple[Any, Any]]:
    thread = thread_number()
    return (((thread >> 3) + first, thread & 7) for first in range(0, SIDE, 16))


def _blank_run(ref: Any) -> Any:
    return mgpu.c(0, ir.VectorType.get((_RUN,), ref.type.element_type))


def _index(scalar: Any) -> Any:
    return arith.index_cast(ir.IndexType.get(), scalar.registers.item())


class Window(NamedTuple):
    """A tile of an array in global memory, or a vector with a number for each row."""

    ref: Ref
    corner: Sequence[Index]
    axes: tuple[int, ...]  # The array's axes along the rows and the columns.

    def read(self, count: Index = SIDE) -> Array:
        """In float32. A vector is 0 from `count` on."""
        layout = MATRIX if len(self.axes) == 2 else ROWS
        blank = plgpu.layout_cast(jnp.zeros((SIDE,) * len(self.axes), self.ref.dtype), layout)

        def read(_: Any, ref: Any, scalars: Any, blank: Any) -> Any:
            def element(zero: Any, index: Any) -> Any:
                place, exists = self._locate(scalars, index, clamp=layout is ROWS)
                return arith.select(exists, memref.load(ref, place), zero)

            return blank.foreach(element, create_array=True)

        result = plgpu.ShapeDtypeStruct(blank.shape, blank.dtype, layout=layout)
        return self._inline(read, count, blank, layout, result).astype(jnp.float32)

    def write(self, tile: Array) -> None:
        def write(_: Any, ref: Any, scalars: Any, tile: Any) -> None:
            def element(value: Any, index: Any) -> None:
                memref.store(value, ref, self._locate(scalars, index, clamp=False)[0])

            tile.foreach(element)

        self._inline(write, SIDE, tile.astype(self.ref.dtype), MATRIX, None)

    def _inline(self, function: Any, count: Index, array: Array, layout: Any, result: Any) -> Any:
        scalars = [jnp.int32(x) for x in (*self.corner, count)]
        types = compat.inline_ref(written=result is None), [_SCALAR] * len(scalars), layout
        return plgpu.inline_mgpu(arg_types=types, return_type=result)(function)(
            self.ref, scalars, array
        )

    def _locate(self, scalars: Any, index: Any, *, clamp: bool) -> tuple[list[Any], Any]:
        *place, count = map(_index, scalars)
        exists = arith.cmpi(arith.CmpIPredicate.slt, index[-1], count)
        if clamp:
            index = *index[:-1], arith.select(exists, index[-1], mgpu.c(0, count.type))
        for axis, step in zip(self.axes, index, strict=True):
            place[axis] = arith.addi(place[axis], step)
        return place, exists
