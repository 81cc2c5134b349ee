"""Masks of a tile that take a few instructions, where comparing indices would take hundreds."""

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.mosaic.layouts import MATRIX, ROWS, SIDE, TILE
from pallas_kernels.mosaic.registers import Fragment, constant, from_words, thread_number
from pallas_kernels.runtime.launch import Index
from pallas_kernels.runtime.mosaic import SCALAR

BAND = 2.0
"""What `band` holds. It is a single bit, and the same one in float16 and in bfloat16."""


BandEnds = Callable[[Any, Any], tuple[Any, Any]]


def band(ends: BandEnds, parameter: Index = 0) -> Array:
    """A left factor that is `BAND` between two columns of each row, and else 0.

    `ends(row, parameter)` gives them in either order. The lower one is inside, and the upper not.
    """
    result = plgpu.ShapeDtypeStruct(TILE, jnp.float16, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(SCALAR,), return_type=result)
    def make(_: object, parameter: Fragment) -> Fragment:
        thread = thread_number(afresh=True)

        def before(end: Fragment) -> Any:
            """Bit c + 16s tells of element s of the thread's pair in block c."""
            counts = ((end + 7 - side - 2 * (thread & 3)) >> 3 for side in range(2))
            even, odd = (_scalar(arith.shli(constant(1), x.registers.item())) - 1 for x in counts)
            return even + odd * 0x10000

        first = (thread >> 1 & 48) + (thread >> 2 & 7)
        rows = [before(a) ^ before(b) for a, b in (ends(first + i, parameter) for i in (0, 8))]
        words = (rows[i % 2] * (0x4000 >> i // 2) & 0x40004000 for i in range(16))
        return from_words([x.registers.item() for x in words], ir.F16Type.get())

    return make(jnp.int32(parameter))


def where_blocks(shift: Index, value: int, inside: Array, outside: Array) -> Array:
    """Takes `inside` for the 8 × 8 blocks (r, c) with `(r ^ c) >> shift == value`."""
    result = plgpu.ShapeDtypeStruct(TILE, inside.dtype, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(SCALAR, MATRIX, MATRIX), return_type=result)
    def select(_: object, shift: Fragment, inside: Fragment, outside: Fragment) -> Fragment:
        first, pairs = thread_number(afresh=True) >> 4 & 6, np.empty_like(inside.registers)
        for i in range(pairs.size):
            apart = (first ^ (i % 2 ^ i // 2)).registers.item()
            is_inside = _scalar(arith.shrui(apart, shift.registers.item())) == value
            pairs.flat[i] = arith.select(
                is_inside.registers.item(), inside.registers.flat[i], outside.registers.flat[i]
            )
        return mgpu.FragmentedArray(_registers=pairs, _layout=inside.layout, _is_signed=None)

    return select(jnp.int32(shift), inside, outside)


def offset_is(compare: Callable[[Any, int], Any], depth: Index = 0) -> Array:
    """Returns `compare(row − column, depth)`. It needs one register, where iotas need eighteen."""
    result = plgpu.ShapeDtypeStruct(TILE, jnp.bool_, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(SCALAR,), return_type=result)
    def mask(_: object, depth: Fragment) -> Fragment:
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
    return offset_is(operator.ge, depth)


def indices(axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, TILE, axis, layout=MATRIX)


def row_numbers() -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (SIDE,), 0, layout=ROWS)


def _scalar(word: ir.Value) -> Fragment:
    return mgpu.FragmentedArray.splat(word, (), is_signed=True)
