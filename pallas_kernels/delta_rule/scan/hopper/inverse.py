"""`(I + a)⁻¹` for a 64 × 64 tile in float16, by doubling blocks as the Triton one does.

Each warp holds 16 rows. It inverts its own block on the diagonal with warp-level matmuls, which
need neither shared memory nor a barrier. Only the last two levels take the whole warpgroup.

This works on a thread's registers. Register `2c + r` holds two neighbours from the 8 × 8 block in
column c and row r of the warp's rows; so four in a row are a 16 × 16 block, in the order of `mma`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.delta_rule.common.numerics import ILL_CONDITIONED
from pallas_kernels.mosaic.layouts import MATRIX, TILE
from pallas_kernels.mosaic.moves import load_tile, store_tile, sync
from pallas_kernels.mosaic.registers import (
    Fragment,
    as_words,
    constant,
    from_words,
    shared_address,
    thread_number,
)
from pallas_kernels.mosaic.tiles import remainder, to_bfloat16, widen
from pallas_kernels.mosaic.wgmma import add_matmuls, matmul, overlap
from pallas_kernels.runtime.launch import Ref

Registers = Sequence[ir.Value]
_FLOAT16 = {"factors": jnp.float16, "dtype": jnp.float16}
_ONE = 0x3C00  # In float16.


def invert(minus_a: Array, x_ref: Ref, a_ref: Ref) -> Array:
    """Returns the inverse, given −a and two tiles of shared memory as scratch space."""
    store_tile(a_ref, minus_a)
    x = _on_registers(_invert_diagonal, minus_a)
    store_tile(x_ref, x)
    sync(fence=True)
    below = _on_registers(partial(_keep_below, 1), matmul((x, a_ref), **_FLOAT16))
    (x,) = add_matmuls((x, (below, x_ref)), **_FLOAT16)

    def share() -> None:
        sync()  # All warps are done with the old X.
        store_tile(x_ref, x)
        sync(fence=True)

    (below,), _ = overlap([[(x, a_ref)]], share, **_FLOAT16)
    below = _on_registers(partial(_keep_below, 2), below)
    return add_matmuls((x, (below, x_ref)), **_FLOAT16)[0]


def invert_compensated(minus_a: Array, low: Array, x_ref: Ref, a_ref: Ref) -> None:
    """Takes −a and its remainder, and leaves T and its own in the tiles, after a Newton step."""

    def x() -> Array:
        return widen(load_tile(x_ref, jnp.float16))

    inverse = invert(minus_a, x_ref, a_ref)
    sync()
    store_tile(x_ref, inverse)
    sync(fence=True)
    # X (2I − (I + a) X), with no identity to hold in registers.
    (product,) = add_matmuls((-x(), (a_ref, x_ref), (low, x_ref)), factors=jnp.float16)
    sync()
    store_tile(a_ref, product.astype(jnp.float16))
    sync(fence=True)
    (exact,) = add_matmuls((2 * x(), (x_ref, a_ref)), factors=jnp.float16)
    sync()
    store_tile(x_ref, to_bfloat16(exact))
    store_tile(a_ref, remainder(exact))


def mark_if_ill_conditioned(minus_a: Array, flag_ref: Ref, *, every_row: bool = False) -> None:
    """Sets the ref's first element to 1 if the chunk is ill-conditioned.

    Each thread estimates a row's sum from the quarter of it that it holds: for the lower of its two
    rows, or for both.
    """
    lines = [
        ".reg .b32 x, sum; .reg .b16 a, b; .reg .f32 total; .reg .pred p; abs.f16x2 sum, $1;",
        *(f"abs.f16x2 x, ${i}; add.f16x2 sum, sum, x;" for i in range(2, 9)),
        "mov.b32 {a, b}, sum; add.f16 a, a, b; cvt.f32.f16 total, a;",
        f"setp.gt.f32 p, total, {ILL_CONDITIONED / 4}; @p st.shared.f32 [$0], 1.0;",
    ]

    @plgpu.inline_mgpu(arg_types=(MATRIX, plgpu.RefType()))
    def judge(_: object, tile: Fragment, ref: ir.Value) -> None:
        text, constraints = "{" + " ".join(lines) + "}", "r," * 9 + "~{memory}"
        for row in (1, 0)[: 1 + every_row]:
            operands = [shared_address(ref), *as_words(tile)[row::2]]
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"), operands, text, constraints, has_side_effects=True
            )

    judge(minus_a, flag_ref)


def _keep_below(size: int, registers: Registers, warp: Fragment, lane: Fragment) -> Registers:
    """Keeps the block below each pair of diagonal ones, which are `size` warps high."""
    # The block above each pair is 0 already. A constant 0 would make ptxas serialise the matmuls.
    return [
        _where((warp ^ index // 4) & (4 - size) == size, x) for index, x in enumerate(registers)
    ]


def _invert_diagonal(registers: Registers, warp: Fragment, lane: Fragment) -> Registers:
    a = registers[:4]
    for block in range(1, 4):
        a = [
            _where(warp == block, new, old)
            for new, old in zip(registers[4 * block :], a, strict=False)
        ]
    zero, row, pair = constant(0), lane >> 2, lane & 3

    # Blocks of 2 × 2: the identity, with −a below it.
    is_diagonal = row >> 1 == pair
    one = _where(row & 1 == 0, constant(_ONE), constant(_ONE << 16))
    upper, lower = (
        _where(is_diagonal, arith.ori(one, arith.andi(x, _where(row & 1 == 1, constant(0xFFFF)))))
        for x in (a[0], a[3])
    )
    x: Registers = [upper, zero, zero, lower]
    minus_a = _as_right_operand(a)
    for level in (1, 2, 3):
        below = _product([zero] * 4, x, minus_a)
        if level == 3:
            below = [zero, below[1], zero, zero]
        else:
            joins = (row >> level) == (pair >> (level - 1)) + 1
            joins &= (row >> level) & 1 == 1
            below = [_where(joins, below[0]), zero, zero, _where(joins, below[3])]
        x = _product(x, below, _as_right_operand([x[0], None, None, x[3]]))
    return [_where(warp == index // 4, x[index % 4]) for index in range(16)]


def _as_right_operand(block: Registers) -> Registers:
    move = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    return [
        constant(0)
        if x is None
        else llvm.inline_asm(x.type, [x], move, "=r,r", has_side_effects=True)
        for x in block
    ]


def _product(c: Registers, a: Registers, b: Registers) -> Registers:
    """`c + a @ b` for 16 × 16 blocks of one warp."""
    text = "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 "
    text += "{$0,$1}, {$2,$3,$4,$5}, {$6,$7}, {$8,$9};"
    two, results = ir.Type.parse("!llvm.struct<(i32, i32)>"), []
    for half in (slice(0, 2), slice(2, 4)):
        both = llvm.inline_asm(
            two, [*a, *b[half], *c[half]], text, "=r,=r" + ",r" * 8, has_side_effects=True
        )
        results += [llvm.extractvalue(a[0].type, both, [i]) for i in range(2)]
    return results


def _where(condition: Fragment, a: Any, b: Any = None) -> Any:
    return arith.select(condition.registers.item(), a, constant(0) if b is None else b)


def _on_registers(function: Callable[[Registers, Any, Any], Registers], tile: Array) -> Array:
    """Applies `function(registers, warp, lane)`, with the registers as int32."""
    result = plgpu.ShapeDtypeStruct(TILE, jnp.float16, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)
    def apply(_: object, tile: Fragment) -> Fragment:
        thread = thread_number()
        return from_words(function(as_words(tile), thread >> 5, thread & 31), tile.mlir_dtype)

    return apply(tile)
