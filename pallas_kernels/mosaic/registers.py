"""A thread's registers in `inline_mgpu`, and hints that keep the compiler from spilling them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.mosaic.layouts import MATRIX, TILE
from pallas_kernels.runtime.launch import Index
from pallas_kernels.runtime.mosaic import SCALAR

Fragment: TypeAlias = mgpu.FragmentedArray
"""A tile or a scalar as `inline_mgpu` sees it: this thread's registers."""

_Arrays = TypeVar("_Arrays")
_unhoisted = ContextVar("unhoisted", default=0)


materialize = lax.optimization_barrier  # Otherwise LLVM delays the work, and its operands spill.


def settle(arrays: _Arrays) -> _Arrays:
    """Like `materialize`, and keeps ptxas too from starting the next work first and spilling.

    It ends the basic block, with a branch that is never taken.
    """
    arrays = materialize(arrays)

    @plgpu.inline_mgpu()
    def branch(_: object) -> None:
        text = (
            "mov.u32 z, %ctaid.z; setp.ne.u32 p, z, 0; STAY: @p nanosleep.u32 0; @p bra.uni STAY;"
        )
        text = "{ .reg .u32 z; .reg .pred p; " + text + " }"
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], text, "~{memory}", has_side_effects=True)

    branch()
    return arrays


def unhoisted(body: Callable[[], Any]) -> Any:
    """Runs code whose addresses and masks are worked out where they are used.

    The compiler would hoist them out of the loops around it, and keep them in registers. That is
    a waste for rare code, and where it leads to spills: beside a full shared memory, the L1 cache
    is too small for those.
    """

    def mark(step: int) -> None:  # It takes effect as the kernel is lowered.
        @plgpu.inline_mgpu()
        def count(_: object) -> None:
            _unhoisted.set(_unhoisted.get() + step)

        count()

    mark(1)
    result = body()
    mark(-1)
    return result


def zero_from(counter: Index) -> Array:
    """0, from a loop's counter that is not negative. What it is added to stays inside the loop."""
    return _on_scalar("shr.s32 $0, $1, 31;", counter)


def afresh(number: Index) -> Array:
    """The same number, but nothing that is worked out from it is shared with other places."""
    return _on_scalar("mov.b32 $0, $1;", number)


def _on_scalar(text: str, number: Index) -> Array:
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(SCALAR,), return_type=result)
    def run(_: object, number: Fragment) -> Fragment:
        word = number.registers.item()
        word = llvm.inline_asm(word.type, [word], text, "=r,r", has_side_effects=True)
        return mgpu.FragmentedArray.splat(word, (), is_signed=True)

    return run(jnp.int32(number))


def constant(bits: int) -> ir.Value:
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


def as_words(tile: Fragment) -> list[ir.Value]:
    """A thread's part of a 16-bit tile. Word `2c + r` is from block (r, c) of its warp's 8 × 8s."""
    return [llvm.bitcast(ir.IntegerType.get_signless(32), x) for x in tile.registers.flat]


def from_words(words: Sequence[ir.Value], element_type: ir.Type) -> Fragment:
    registers = np.empty(MATRIX.to_mgpu().registers_shape(TILE), object)
    for index, word in enumerate(words):
        registers.flat[index] = llvm.bitcast(ir.VectorType.get((2,), element_type), word)
    return mgpu.FragmentedArray(_registers=registers, _layout=MATRIX.to_mgpu(), _is_signed=None)


def shared_address(ref: ir.Value) -> ir.Value:
    return llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(ref))
