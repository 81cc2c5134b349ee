"""Elementwise operations on a tile in registers, in fewer instructions than the compiler's."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.mosaic.layouts import MATRIX, TILE
from pallas_kernels.mosaic.registers import Fragment, as_words


def divide(a: Any, b: Array) -> Array:
    """In two instructions. An exact quotient has a branch for each element."""
    result = plgpu.ShapeDtypeStruct(TILE, jnp.float32, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)
    def invert(_: object, tile: Fragment) -> Fragment:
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
    def convert(_: object, tile: Fragment) -> Fragment:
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


def zeros(dtype: DTypeLike = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.zeros(TILE, dtype), MATRIX)
