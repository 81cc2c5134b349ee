"""A warp's own instructions, for Triton kernels whose tiles are too small for Triton's layouts.

A value is a vector with one element for each thread of the program, which Triton can lay out in
only one way. Nothing then passes through shared memory, and no warp waits for another.

Lane `4·row + pair` of a warp holds columns `2·pair` and `2·pair + 1` of an 8 × 8 block's row:
as two float32 values, or as one *word* of two bfloat16.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.tf32 import from_bits, to_bits
from pallas_kernels.common.tiles import iota, load, store
from pallas_kernels.runtime import interpreter
from pallas_kernels.runtime.launch import Index, Ref
from pallas_kernels.runtime.lowering.assembly import address_p, ptx

WARP = 32


def shuffle(x: Array, lane: Array) -> Array:
    """What each thread finds at that lane of its warp."""
    if interpreter.is_target():
        return x[(iota(x.shape, 0) & -WARP) + (lane & WARP - 1)]
    return ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [x.dtype], x, lane)[0]


def pack(first: Array, second: Array) -> Array:
    """The word of two values, which are rounded unless they are bfloat16."""
    if interpreter.is_target():
        low, high = (to_bits(x.astype(jnp.bfloat16).astype(jnp.float32)) for x in (first, second))
        return (low >> 16 & 0xFFFF) | high
    is_narrow = first.dtype == jnp.bfloat16
    text = "mov.b32 $0, {$1, $2};" if is_narrow else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return ptx(text, [jnp.int32], first, second)[0]


def unpack(word: Array) -> tuple[Array, Array]:
    return from_bits(word << 16), from_bits(word & -0x10000)


def pack_with_remainder(first: Array, second: Array) -> tuple[Array, Array]:
    """Two words, of the rounded values and of their remainders. Together they have 16 bits."""
    rounded = unpack(word := pack(first, second))
    return word, pack(first - rounded[0], second - rounded[1])


def transpose(word: Array) -> Array:
    if interpreter.is_target():
        return pack(*_from_block(_block(unpack(word)).mT))
    return ptx("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", [jnp.int32], word)[0]


def multiply_add(c: Sequence[Array], a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
    """`c + a @ bᵀ` in each warp.

    Args:
        c: 16 × 8, as the two values of its upper block and the two of its lower one.
        a: 16 × 16, as the words of its upper and lower left block, and then of the right ones.
        b: 8 × 16, as the words of its left and right block.
    """
    if interpreter.is_target():
        left, right = (jnp.stack([_block(unpack(x)) for x in words]) for words in (a, b))
        found = jnp.einsum("hrwik,hwjk->rwij", left.reshape(2, 2, -1, 8, 8), right)
        return [
            x + y for x, y in zip(c, _from_block(found[0]) + _from_block(found[1]), strict=True)
        ]
    text = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
    text += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    return ptx(text, [jnp.float32] * 4, *a, *b, *c)


def load_run(
    ref: Ref, *index: Index, size: int, skip: int = 0, where: Array | None = None
) -> list[Array]:
    """Each thread's `size` elements, or 0 unless `where`. They start at a multiple of `size`.

    `skip` is added to the last index, at no cost.
    """
    if interpreter.is_target() or ref.shape[-1] % size:
        return [load(ref, *index[:-1], index[-1] + skip + i, where=where) for i in range(size)]
    bits, names = 8 * ref.dtype.itemsize, [f"${i}" for i in range(size)]
    text = f"ld.global.v{size}.b{bits} {{{', '.join(names)}}}, [${size}+{skip * bits // 8}];"
    if where is None:
        return ptx(text, [ref.dtype] * size, address_p.bind(ref, *index))
    blank = "".join(f"mov.b{bits} {x}, 0; " for x in names)
    return _guarded(blank, text, [ref.dtype] * size, where, address_p.bind(ref, *index))


def store_run(
    ref: Ref, *index: Index, values: Sequence[Array], skip: int = 0, where: Array | None
) -> None:
    if interpreter.is_target() or ref.shape[-1] % len(values):
        for i, value in enumerate(values):
            store(ref, *index[:-1], index[-1] + skip + i, value=value, where=where)
        return
    bits, names = 8 * ref.dtype.itemsize, ", ".join(f"${i + 2}" for i in range(len(values)))
    text = f"st.global.v{len(values)}.b{bits} [$1+{skip * bits // 8}], {{{names}}};"
    operands = address_p.bind(ref, *index), *(x.astype(ref.dtype) for x in values)
    # Triton wants a result from any assembly.
    _guarded("", text, [jnp.int32], jnp.bool_(True) if where is None else where, *operands)


def _guarded(before: str, text: str, results: list[Any], where: Array, *operands: Array) -> Any:
    test = f".reg .pred p; setp.ne.b32 p, ${len(results) + len(operands)}, 0;"
    return ptx(f"{{ {test} {before}@p {text} }}", results, *operands, where.astype(jnp.int32))


def _block(values: Sequence[Array]) -> Array:
    return jnp.stack(values, axis=1).reshape(-1, 8, 8)


def _from_block(blocks: Array) -> list[Array]:
    return list(blocks.reshape(-1, 2).T)
