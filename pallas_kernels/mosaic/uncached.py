"""A thread's loads and stores of global memory that leave the L1 cache alone.

Beside a full shared memory that cache holds some 200 lines. Data that passes once would push out
the few registers that a kernel spills, and each of those would then cost a trip to the L2 cache.
"""

import operator
from collections.abc import Sequence
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm


def load_element(ref: ir.Value, place: Sequence[ir.Value]) -> Any:
    bits = mgpu.utils.bitwidth(ref.type.element_type)
    text, constraints = (
        f"ld.global.L1::no_allocate.b{bits} $0, [$1];",
        "=h,l" if bits == 16 else "=r,l",
    )
    word = _run(f"i{bits}", text, constraints, _address(ref, place))
    return llvm.bitcast(ref.type.element_type, word)


def load_words(ref: ir.Value, place: Sequence[ir.Value], count: int) -> list[ir.Value]:
    """`count` is a multiple of 4, and the place is aligned to 16 bytes."""
    address, words = _address(ref, place), []
    for first in range(0, count, 4):
        text = f"ld.global.L1::no_allocate.v4.b32 {{$0, $1, $2, $3}}, [$4+{4 * first}];"
        four = _run("!llvm.struct<(i32, i32, i32, i32)>", text, "=r,=r,=r,=r,l", address)
        words += [llvm.extractvalue(ir.Type.parse("i32"), four, [i]) for i in range(4)]
    return words


def store_words(
    ref: ir.Value,
    place: Sequence[ir.Value],
    steps: Sequence[int],
    words: Sequence[ir.Value],
    where: Any,
) -> None:
    """Writes `steps` along each axis from `place`. It has no branch, and shares the address."""
    address, (strides, _) = _address(ref, place), ref.type.get_strides_and_offset()
    start = sum(map(operator.mul, steps, strides)) * mgpu.utils.bytewidth(ref.type.element_type)
    address = arith.addi(address, mgpu.c(start, address.type))
    for first in range(0, len(words), 4):
        text = f"@$5 st.global.L1::no_allocate.v4.b32 [$0+{4 * first}], {{$1, $2, $3, $4}};"
        operands = address, *words[first : first + 4], where.registers.item()
        _run("!llvm.void", text, "l,r,r,r,r,b,~{memory}", *operands)


def _address(ref: ir.Value, place: Sequence[ir.Value]) -> Any:
    element = mgpu.utils.memref_slice(ref, (*place[:-1], mgpu.ds(place[-1], 1)))
    return llvm.ptrtoint(ir.Type.parse("i64"), mgpu.utils.memref_ptr(element))


def _run(result: str, text: str, constraints: str, *operands: Any) -> Any:
    return llvm.inline_asm(
        ir.Type.parse(result), operands, text, constraints, has_side_effects=True
    )
