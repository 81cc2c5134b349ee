"""Vectors with a number for each row or column of a tile."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.mosaic.layouts import COLUMNS, MATRIX, ROWS, SIDE, TILE
from pallas_kernels.mosaic.registers import Fragment, shared_address, thread_number
from pallas_kernels.runtime.launch import Ref
from pallas_kernels.runtime.mosaic import mosaic_load


def zero_vector(dtype: DTypeLike = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.zeros(SIDE, dtype), ROWS)


def by_row(vector: Array) -> Array:
    return lax.broadcast_in_dim(vector, TILE, [0])


def by_column(vector: Array) -> Array:
    return lax.broadcast_in_dim(vector, TILE, [1])


def diagonal(tile: Array) -> Array:
    result = plgpu.ShapeDtypeStruct((SIDE,), tile.dtype, layout=ROWS)

    @plgpu.inline_mgpu(arg_types=(MATRIX, ROWS), return_type=result)
    def extract(_: object, tile: Fragment, blank: Fragment) -> Fragment:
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
    return mosaic_load(ref, ROWS, optimized=False)


def columns(vector_ref: Ref) -> Array:
    """A vector in shared memory as a tile, with an element in each column."""
    return by_column(mosaic_load(vector_ref, COLUMNS, optimized=False))


def accumulate(ref: Ref, *, reverse: bool = False, exclusive: bool = False) -> None:
    """Replaces a vector by its running sums. The first warp does it, so it needs barriers."""
    count = math.prod(ref.shape) // 32  # For each lane.
    own, way = [f"x{i}" for i in range(count)], "down" if reverse else "up"
    ordered = own[::-1] if reverse else own
    shift = f"shfl.sync.{way}.b32 t|p, total, %d, {31 * reverse}, -1;"
    lines = [
        f".reg .f32 total, t, x<{count}>; .reg .pred p;",
        f"ld.shared.v{count}.f32 {{{', '.join(own)}}}, [$0];",
        *(f"add.f32 {b}, {a}, {b};" for a, b in itertools.pairwise(ordered)),
        f"mov.f32 total, {ordered[-1]};",
        *(shift % 2**i + "@p add.f32 total, total, t;" for i in range(5)),
        shift % 1 + "@!p mov.f32 t, 0.0;",
        *(f"add.f32 {x}, t, {x};" for x in own),
    ]
    sums = (["t", *ordered[:-1]] if exclusive else ordered)[:: -1 if reverse else 1]
    lines.append(f"st.shared.v{count}.f32 [$0], {{{', '.join(sums)}}};")

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def add_up(_: object, ref: ir.Value) -> None:
        thread, text = thread_number(), "{" + " ".join(lines) + "}"
        place = arith.addi(shared_address(ref), (thread * (4 * count)).registers.item())
        with mgpu.when((thread < 32).registers.item()):
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"), [place], text, "r,~{memory}", has_side_effects=True
            )

    add_up(ref)
