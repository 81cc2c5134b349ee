"""64 × 64 tiles in the registers of a Hopper warpgroup, for Mosaic GPU kernels."""

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.mosaic import compat
from pallas_kernels.runtime.launch import Index, Ref

SIDE = 64
TILE = (SIDE, SIDE)
MATRIX = plgpu.Layout.WGMMA
ROWS, COLUMNS = MATRIX.reduce(1), MATRIX.reduce(0)  # A number for each row, or for each column.
SCALAR = plgpu.Layout.WG_SPLAT(())
_SWIZZLE = plgpu.SwizzleTransform(128)
SHARED_TILE = plgpu.RefType((_SWIZZLE,))
_unhoisted = ContextVar("unhoisted", default=0)

now = lax.optimization_barrier  # Otherwise LLVM delays the work, and its operands spill.


def tiles(count: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory for 16-bit tiles. Run c of row r, of 16 bytes, lies in place `c ^ r % 8`."""
    return plgpu.SMEM((*count, *TILE), dtype, transforms=(_SWIZZLE,))


def unhoisted(body: Callable[[], Any]) -> Any:
    """Runs code whose addresses and masks are worked out where they are used.

    The compiler would hoist them out of the loops around it, and keep them in registers. That is
    a waste for rare code, and where it leads to spills: beside a full shared memory, the L1 cache
    is too small for those.
    """

    def mark(step: int) -> None:  # It takes effect as the kernel is lowered.
        @plgpu.inline_mgpu()
        def count(_: Any) -> None:
            _unhoisted.set(_unhoisted.get() + step)

        count()

    mark(1)
    result = body()
    mark(-1)
    return result


def zero_from(counter: Index) -> Array:
    """0, from a loop's counter that is not negative. What it is added to stays inside the loop."""
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(SCALAR,), return_type=result)
    def shift(_: Any, counter: Any) -> Any:
        word = counter.registers.item()
        zero = llvm.inline_asm(
            word.type, [word], "shr.s32 $0, $1, 31;", "=r,r", has_side_effects=True
        )
        return mgpu.FragmentedArray.splat(zero, (), is_signed=True)

    return shift(counter)


def constant(bits: int) -> Any:
    """A 32-bit word, for `inline_mgpu`."""
    return mgpu.c(bits, ir.IntegerType.get_signless(32))


def thread_number(*, afresh: bool = False) -> Any:
    """The thread's index, for `inline_mgpu`. `afresh` rereads it, which frees registers."""
    read = "mov.u32 $0, %tid.x;"
    number = llvm.inline_asm(
        ir.IntegerType.get_signless(32),
        [],
        read,
        "=r",
        has_side_effects=afresh or _unhoisted.get() > 0,
    )
    return mgpu.FragmentedArray.splat(number, (), is_signed=True) & 127


def depth_is(compare: Callable[[Any, int], Any], depth: Index = 0) -> Array:
    """Returns `compare(row − column, depth)`. It needs one register, where iotas need eighteen."""
    result = plgpu.ShapeDtypeStruct(TILE, jnp.bool_, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(SCALAR,), return_type=result)
    def mask(_: Any, depth: Any) -> Any:
        thread, layout = thread_number(), MATRIX.to_mgpu()
        own = (thread >> 1 & 48) + (thread >> 2 & 7) - 2 * (thread & 3) - depth
        pairs = np.empty(layout.registers_shape(TILE), object)
        for index in range(pairs.size):
            shift = 8 * (index // 2 - index % 2)
            two = [compare(own, shift + i).registers.item() for i in range(2)]
            pairs.flat[index] = vector.from_elements(ir.Type.parse("vector<2xi1>"), two)
        return mgpu.FragmentedArray(_registers=pairs, _layout=layout, _is_signed=False)

    return mask(jnp.int32(depth))


def lower_triangle(depth: Index = 0) -> Array:
    """Keeps the elements that lie at least `depth` below the diagonal."""
    return depth_is(operator.ge, depth)


def indices(axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, TILE, axis, layout=MATRIX)


def row_numbers() -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (SIDE,), 0, layout=ROWS)


def divide(a: Any, b: Array) -> Array:
    """In two instructions. An exact quotient has a branch for each element."""
    result = plgpu.ShapeDtypeStruct(TILE, jnp.float32, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)
    def invert(_: Any, tile: Any) -> Any:
        pairs = np.empty_like(tile.registers)
        for index, pair in enumerate(tile.registers.flat):
            two = [vector.extract(pair, [], [side]) for side in range(2)]
            two = [llvm.inline_asm(x.type, [x], "rcp.approx.ftz.f32 $0, $1;", "=f,f") for x in two]
            pairs.flat[index] = vector.from_elements(pair.type, two)
        return mgpu.FragmentedArray(_registers=pairs, _layout=tile.layout, _is_signed=None)

    return a * invert(b)


def widen(tile: Array) -> Array:
    """In float32. A bfloat16 takes one instruction, where the compiler's own way may take two."""
    if tile.dtype != jnp.bfloat16:
        return tile.astype(jnp.float32)
    result = plgpu.ShapeDtypeStruct(TILE, jnp.float32, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)
    def convert(_: Any, tile: Any) -> Any:
        pairs, texts = (
            np.empty_like(tile.registers),
            ("shl.b32 $0, $1, 16;", "and.b32 $0, $1, 0xffff0000;"),
        )
        for index, word in enumerate(as_words(tile)):
            two = [llvm.inline_asm(ir.F32Type.get(), [word], text, "=f,r") for text in texts]
            pairs.flat[index] = vector.from_elements(ir.Type.parse("vector<2xf32>"), two)
        return mgpu.FragmentedArray(_registers=pairs, _layout=tile.layout, _is_signed=None)

    return convert(tile)


def to_bfloat16(tile: Array) -> Array:
    return tile.astype(jnp.bfloat16)


def remainder(tile: Array) -> Array:
    """What rounding to bfloat16 takes from a tile."""
    return to_bfloat16(tile - widen(to_bfloat16(tile)))


def zeros(dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.zeros(TILE, dtype), MATRIX)


def zero_vector(dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.zeros(SIDE, dtype), ROWS)


def by_row(vector: Array) -> Array:
    return lax.broadcast_in_dim(vector, TILE, [0])


def by_column(vector: Array) -> Array:
    return lax.broadcast_in_dim(vector, TILE, [1])


def diagonal(tile: Array) -> Array:
    result = plgpu.ShapeDtypeStruct((SIDE,), tile.dtype, layout=ROWS)

    @plgpu.inline_mgpu(arg_types=(MATRIX, ROWS), return_type=result)
    def extract(_: Any, tile: Any, blank: Any) -> Any:
        thread, found = thread_number(), np.empty_like(blank.registers)
        is_odd, owner = thread & 4 == 4, (thread & 28) + (thread >> 3 & 3)
        for lower in range(2):  # A warp's rows meet the diagonal in two 8 × 8 blocks.
            pair = tile.registers.flat[3 * lower]
            for warp in range(1, 4):
                other = tile.registers.flat[4 * warp + 3 * lower]
                pair = arith.select((thread >> 5 == warp).registers.item(), other, pair)
            odd, even = (vector.extract(pair, [], [side]) for side in (1, 0))
            own = arith.select(is_odd.registers.item(), odd, even)
            shuffle = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
            operands = [own, owner.registers.item()]
            value = llvm.inline_asm(own.type, operands, shuffle, "=f,f,r", has_side_effects=True)
            found.flat[lower] = vector.broadcast(blank.registers.flat[0].type, value)
        return mgpu.FragmentedArray(_registers=found, _layout=blank.layout, _is_signed=None)

    return extract(tile, zero_vector())


def load_vector(ref: Ref) -> Array:
    return compat.mosaic_load(ref, ROWS, optimized=False)


def columns(vector_ref: Ref) -> Array:
    """A vector in shared memory as a tile, with an element in each column."""
    return by_column(compat.mosaic_load(vector_ref, COLUMNS, optimized=False))


def as_words(tile: Any) -> list[Any]:
    """A thread's part of a 16-bit tile. Word `2c + r` is from block (r, c) of its warp's 8 × 8s."""
    return [llvm.bitcast(ir.IntegerType.get_signless(32), x) for x in tile.registers.flat]


def from_words(words: Sequence[Any], element_type: Any) -> Any:
    registers = np.empty(MATRIX.to_mgpu().registers_shape(TILE), object)
    for index, word in enumerate(words):
        registers.flat[index] = llvm.bitcast(ir.VectorType.get((2,), element_type), word)
    return mgpu.FragmentedArray(_registers=registers, _layout=MATRIX.to_mgpu(), _is_signed=None)


def shared_address(ref: Any) -> Any:
    return llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(ref))
