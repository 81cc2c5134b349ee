"""The gates' running sum c, in base 2, and the decay `G[i, j] = 2^(c[i] − c[j])` between tokens."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.delta_rule.common.numerics import MIN_LOG_DECAY
from pallas_kernels.mosaic.layouts import MATRIX, ROWS, SIDE, TILE
from pallas_kernels.mosaic.moves import as_index
from pallas_kernels.mosaic.registers import Fragment, from_words, thread_number
from pallas_kernels.runtime.launch import Ref


def log2_gates(g: Array) -> Array:
    return jnp.where(g < MIN_LOG_DECAY, MIN_LOG_DECAY, g) * math.log2(math.e)


def weigh(
    tile: Array,
    visible: Array,
    rows: Array,
    c_ref: Ref,
    weights_ref: Ref,
    *,
    dtype: DTypeLike,
    negate: bool = False,
    with_remainder: bool = False,
) -> Any:
    """`tile[i, j] · 2^(rows[i] − c[j]) · weights[j]` where visible, and else 0, in 16 bits.

    `with_remainder` also returns the rounding error, as a second tile.

    It is written out eight columns at a time. Left to itself, the compiler finds all the weights
    first, and runs out of registers.
    """
    types = MATRIX, MATRIX, ROWS, plgpu.RefType(), plgpu.RefType()

    result = plgpu.ShapeDtypeStruct(TILE, jnp.dtype(dtype), layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=types, return_type=[result] * (1 + with_remainder))
    def apply(
        _: object, tile: Fragment, visible: Fragment, rows: Fragment, *refs: ir.Value
    ) -> list[Fragment]:
        pair, single = tile.registers.flat[0].type, tile.mlir_dtype
        narrow, first = mgpu.utils.dtype_to_ir_type(dtype), 2 * (thread_number() & 3)
        parts: list[list[Any]] = [[] for _ in range(1 + with_remainder)]
        pack = f"cvt.rn.{narrow}x2.f32 $0, $2, $1;"

        def element(index: int, side: int, c: ir.Value, weight: ir.Value) -> Any:
            value, is_visible, c, weight = (
                vector.extract(x, [], [side])
                for x in (tile.registers.flat[index], visible.registers.flat[index], c, weight)
            )
            row = rows.registers.flat[index % 2]
            row = vector.extract(row, [], [0]) if isinstance(row.type, ir.VectorType) else row
            # The mask comes before the exponential, which overflows above the diagonal.
            exponent = arith.select(is_visible, arith.subf(row, c), mgpu.c(-math.inf, single))
            decay = llvm.inline_asm(single, [exponent], "ex2.approx.ftz.f32 $0, $1;", "=f,f")
            return arith.mulf(arith.negf(value) if negate else value, arith.mulf(decay, weight))

        for block in range(SIDE // 8):
            place = [as_index(first + 8 * block)]
            columns = [vector.load(pair, ref, place, alignment=8) for ref in refs]
            for index in (2 * block, 2 * block + 1):
                two = [element(index, side, *columns) for side in range(2)]
                for words in parts:
                    if words is not parts[0]:
                        two = [
                            arith.subf(x, arith.extf(single, arith.truncf(narrow, x))) for x in two
                        ]
                    word = first.mlir_dtype
                    words.append(
                        llvm.inline_asm(word, two, pack, "=r,f,f,~{memory}", has_side_effects=True)
                    )
        return [from_words(words, narrow) for words in parts]

    tiles = apply(tile, visible, rows, c_ref, weights_ref)
    return tiles if with_remainder else tiles[0]
