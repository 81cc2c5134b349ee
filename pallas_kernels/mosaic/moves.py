"""Loads, stores and copies that Pallas lacks: strided, transposed, or of a tile's first rows.

They are written per thread, in Mosaic's low-level interface.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, memref, vector

from pallas_kernels.common.tiles import pick
from pallas_kernels.mosaic.layouts import MATRIX, ROWS, SHARED_TILE, SIDE, TILE
from pallas_kernels.mosaic.registers import (
    Fragment,
    as_words,
    from_words,
    shared_address,
    thread_number,
)
from pallas_kernels.mosaic.uncached import load_element, store_words
from pallas_kernels.runtime.launch import Index, Ref
from pallas_kernels.runtime.mosaic import SCALAR, inline_ref

RUN = 8  # Elements.


def sync(*, everyone: bool = False, first_two: bool = False, fence: bool = False) -> None:
    """A barrier for the warpgroup, or for more of them, that makes their stores visible.

    TMA and the tensor cores see those only after a `fence`, which waits for global memory too.
    """

    def run(text: str) -> None:
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], text, "~{memory}", has_side_effects=True)

    @plgpu.inline_mgpu()
    def wait(_: object) -> None:
        if fence:
            run("fence.proxy.async.shared::cta;")
        if first_two:
            run("bar.sync 15, 256;")  # The barriers from 1 up are the warpgroups' own.
        else:
            (gpu.barrier if everyone else mgpu.warpgroup_barrier)()

    wait()


def any_below(tile: Array, bound: float) -> Array:
    """Whether any element is, for all the warpgroup's threads alike. It is a barrier too."""
    lines = "setp.lt.f32 p, $1, $2; bar.red.or.pred p, $3, 128, p; selp.u32 $0, 1, 0, p;"
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)
    def vote(_: object, tile: Fragment) -> Fragment:
        floats = [vector.extract(x, [], [side]) for x in tile.registers.flat for side in range(2)]
        least = reduce(arith.minnumf, (reduce(arith.minnumf, floats[i::4]) for i in range(4)))
        group = mgpu.warpgroup_idx(sync=False)
        operands = [least, mgpu.c(bound, least.type), arith.addi(group, mgpu.c(1, group.type))]
        text = "{ .reg .pred p; " + lines + " }"
        found = llvm.inline_asm(
            group.type, operands, text, "=r,f,f,r,~{memory}", has_side_effects=True
        )
        return mgpu.FragmentedArray.splat(found, (), is_signed=True)

    return vote(tile) != 0


def load_tile(tile_ref: Ref, dtype: DTypeLike | None = None, *, transpose: bool = False) -> Array:
    """Reads the bits as the ref's own dtype, or as another of 16 bits."""
    dtype = jnp.dtype(dtype or tile_ref.dtype)
    result = plgpu.ShapeDtypeStruct(TILE, dtype, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(SHARED_TILE,), return_type=result)
    def load(_: object, ref: ir.Value) -> Fragment:
        words = []
        for text, address in _blocks(ref, transpose):
            four = llvm.inline_asm(
                ir.Type.parse("!llvm.struct<(i32, i32, i32, i32)>"),
                [address],
                text.format(move="ldmatrix", base="$4", operands="{$0, $1, $2, $3}, [place]"),
                "=r,=r,=r,=r,r,~{memory}",
                has_side_effects=True,
            )
            words += [llvm.extractvalue(address.type, four, [i]) for i in range(4)]
        return from_words(words, mgpu.utils.dtype_to_ir_type(dtype))

    return load(tile_ref)


def store_tile(tile_ref: Ref, tile: Array, *, transpose: bool = False) -> None:
    """Stores the bits, whichever 16-bit dtype the ref has."""

    @plgpu.inline_mgpu(arg_types=(SHARED_TILE, MATRIX))
    def store(_: object, ref: ir.Value, tile: Fragment) -> None:
        words = as_words(tile)
        for block, (text, address) in enumerate(_blocks(ref, transpose)):
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"),
                [address, *words[4 * block : 4 * block + 4]],
                text.format(move="stmatrix", base="$0", operands="[place], {$1, $2, $3, $4}"),
                "r,r,r,r,r,~{memory}",
                has_side_effects=True,
            )

    store(tile_ref, tile)


def _blocks(ref: ir.Value, transpose: bool) -> Iterator[tuple[str, ir.Value]]:
    """For each 16 × 16 block of a warp's rows, the code that moves it and the thread's address."""
    thread = thread_number()
    if transpose:
        row, run = (thread & 7) + (thread >> 1 & 8), (thread >> 4 & 6) + (thread >> 3 & 1)
    else:
        row, run = (thread & 15) + (thread >> 1 & 48), thread >> 4 & 1
    offset = 2 * (row * SIDE + (run ^ (thread & 7)) * RUN)
    address = arith.addi(shared_address(ref), offset.registers.item())
    step, stride, form = ("add.u32", 32 * SIDE, ".trans") if transpose else ("xor.b32", 32, "")
    for block in range(4):
        text = f".reg .b32 place; {step} place, {{base}}, {stride * block}; "
        text += f"{{move}}.sync.aligned.m8n8.x4{form}.shared.b16 {{operands}};"
        yield "{{ " + text + " }}", address


def round_to_bfloat16(tile_ref: Ref) -> None:
    """Converts a float16 tile in place."""

    @plgpu.inline_mgpu(arg_types=(SHARED_TILE,))
    def convert(_: object, ref: ir.Value) -> None:
        half = blank_run(ref).type
        single, brain = (ir.Type.parse(f"vector<{RUN}x{name}>") for name in ("f32", "bf16"))
        for row, run in _own_runs():
            place = [as_index(row), as_index(run * RUN)]
            values = arith.extf(single, vector.load(half, ref, place, alignment=16))
            vector.store(llvm.bitcast(half, arith.truncf(brain, values)), ref, place, alignment=16)

    convert(tile_ref)


def clear_rows(tile_ref: Ref, first: Index) -> None:
    """Sets a tile to 0 from a row on."""

    @plgpu.inline_mgpu(arg_types=(SHARED_TILE, SCALAR))
    def clear(_: object, ref: ir.Value, first: Fragment) -> None:
        for row, run in _own_runs():
            with mgpu.when((row >= first).registers.item()):
                vector.store(
                    blank_run(ref), ref, [as_index(row), as_index(run * RUN)], alignment=16
                )

    clear(tile_ref, jnp.int32(first))


def copy_rows(tile_ref: Ref, ref: Ref, corner: Sequence[Index], count: Index) -> None:
    """Writes the bits of a tile's first rows to `[tokens, heads, channels]` in global memory."""

    @plgpu.inline_mgpu(arg_types=(SHARED_TILE, plgpu.RefType(), [SCALAR] * 4))
    def copy(_: object, tile: ir.Value, ref: ir.Value, scalars: list[Fragment]) -> None:
        def read(row: Fragment, run: Fragment) -> Any:
            place = [as_index(row), as_index((run ^ (row & 7)) * RUN)]
            return vector.load(blank_run(tile).type, tile, place, alignment=16)

        _write_rows(read, ref, *scalars)

    copy(tile_ref, ref, [jnp.int32(x) for x in (*corner, count)])


def fill_rows(ref: Ref, corner: Sequence[Index], count: Index, *, nan: Array) -> None:
    """Like `copy_rows`, for a tile of zeros or, if `nan`, of NaN."""

    @plgpu.inline_mgpu(arg_types=(SCALAR, plgpu.RefType(), [SCALAR] * 4))
    def fill(_: object, word: Fragment, ref: ir.Value, scalars: list[Fragment]) -> None:
        four = vector.broadcast(ir.Type.parse("vector<4xi32>"), word.registers.item())
        _write_rows(lambda *_: four, ref, *scalars)

    # With all bits set, a word is two NaNs in either 16-bit dtype.
    fill(pick(nan, -1, 0), ref, [jnp.int32(x) for x in (*corner, count)])


def _write_rows(
    values: Callable[[Any, Any], Any],
    ref: ir.Value,
    token: Fragment,
    head: Fragment,
    channel: Fragment,
    count: Fragment,
) -> None:
    runs = list(_own_runs())
    place = [as_index(x) for x in (token + runs[0][0], head, channel + runs[0][1] * RUN)]
    for number, (row, run) in enumerate(runs):
        four = vector.bitcast(ir.Type.parse("vector<4xi32>"), values(row, run))
        words = [vector.extract(four, [], [i]) for i in range(4)]
        where = is_inside(ref, channel + run * RUN, row < count)
        store_words(ref, place, (16 * number, 0, 0), words, where)


def is_inside(ref: ir.Value, column: Fragment, has_row: Fragment) -> Fragment:
    """Guards a run's store. Tiles come in pairs, which may reach past the array's last axis."""
    width = ref.type.shape[-1]
    return has_row & (column < width) if width % (2 * SIDE) else has_row


def _own_runs() -> Iterator[tuple[Fragment, Fragment]]:
    thread = thread_number(afresh=True)
    return (((thread >> 3) + first, thread & 7) for first in range(0, SIDE, 16))


def blank_run(ref: ir.Value) -> ir.Value:
    return mgpu.c(0, ir.VectorType.get((RUN,), ref.type.element_type))


def as_index(scalar: Fragment) -> ir.Value:
    return arith.index_cast(ir.IndexType.get(), scalar.registers.item())


class Window(NamedTuple):
    """A tile of an array in global memory, or a vector with a number for each row."""

    ref: Ref
    corner: Sequence[Index]
    axes: tuple[int, ...]  # The array's axes along the rows and the columns.
    strides: tuple[int, ...] = (1, 1)  # The steps along them.
    sizes: tuple[Index, Index] | None = None  # Of a tile that may reach past the array's end.

    def read(self, count: Index = SIDE) -> Array:
        """A vector is 0 from `count` on."""
        layout = self._layout
        blank = plgpu.layout_cast(jnp.zeros((SIDE,) * len(self.axes), self.ref.dtype), layout)

        def read(_: object, ref: ir.Value, scalars: list[Fragment], blank: Fragment) -> Fragment:
            def element(zero: ir.Value, index: Sequence[ir.Value]) -> Any:
                place, exists = self._locate(scalars, index, clamp=self._is_masked)
                value = (load_element if layout is ROWS else memref.load)(ref, place)
                return arith.select(exists, value, zero) if self._is_masked else value

            return blank.foreach(element, create_array=True)

        result = plgpu.ShapeDtypeStruct(blank.shape, blank.dtype, layout=layout)
        return self._inline(read, count, blank, result)

    def write(self, values: Array, count: Index = SIDE) -> None:
        """Of a vector, only the first `count`."""

        def write(_: object, ref: ir.Value, scalars: list[Fragment], values: Any) -> None:
            def element(value: ir.Value, index: Sequence[ir.Value]) -> None:
                place, exists = self._locate(scalars, index, clamp=False)
                with mgpu.when(exists) if self._is_masked else nullcontext():
                    memref.store(value, ref, place)

            values.foreach(element)

        self._inline(write, count, values.astype(self.ref.dtype), None)

    @property
    def _layout(self) -> Any:
        return MATRIX if len(self.axes) == 2 else ROWS

    @property
    def _is_masked(self) -> bool:
        return self._layout is ROWS or self.sizes is not None

    def _inline(self, function: Any, count: Index, array: Array, result: Any) -> Any:
        scalars = [jnp.int32(x) for x in (*self.corner, *(self.sizes or [count]))]
        types = inline_ref(written=result is None), [SCALAR] * len(scalars), self._layout
        return plgpu.inline_mgpu(arg_types=types, return_type=result)(function)(
            self.ref, scalars, array
        )

    def _locate(
        self, scalars: list[Fragment], index: Sequence[ir.Value], *, clamp: bool
    ) -> tuple[list[Any], Any]:
        place, counts = (
            list(map(as_index, x))
            for x in (scalars[: len(self.corner)], scalars[len(self.corner) :])
        )
        less = partial(arith.cmpi, arith.CmpIPredicate.slt)
        exists = reduce(arith.andi, map(less, index, counts))
        if clamp and self.sizes is None:
            index = [arith.select(exists, index[0], mgpu.c(0, index[0].type))]
        for axis, step, stride in zip(self.axes, index, self.strides, strict=False):
            place[axis] = arith.addi(place[axis], arith.muli(step, mgpu.c(stride, step.type)))
        if clamp and self.sizes is not None:  # Even the corner may lie outside.
            place = [arith.select(exists, x, mgpu.c(0, x.type)) for x in place]
        return place, exists
