"""A launch's kernel as Triton IR that runs without XLA, for any leading dimensions and sizes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import compat
from pallas_kernels.launch import Kernel, Output, Ref, Role, pallas_call

_NARROW_BYTES = 2**32  # Pallas indexes a larger array with 64 bits.


@dataclass(frozen=True)
class Operand:
    """All that compiled code knows of an array."""

    trailing: tuple[int, ...]
    dtype: Any
    wide: bool

    @classmethod
    def of(cls, array: Any) -> "Operand":
        dtype = jnp.dtype(array.dtype)
        return cls(
            tuple(array.shape[1:]), dtype, math.prod(array.shape) * dtype.itemsize > _NARROW_BYTES
        )

    def example(self) -> Output:
        row_bytes = math.prod(self.trailing) * self.dtype.itemsize
        return Output((_NARROW_BYTES // row_bytes + self.wide, *self.trailing), self.dtype)


def triton_ir(kernel: Kernel, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> str:
    """The kernel as a function of its sizes (int32), its input pointers and its output ones."""
    count = kernel.leaves.count(Role.SIZE)

    def body(refs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        kernel.run(refs[count:], outputs, [ref[...] for ref in refs[:count]])

    def call(*arrays: jax.Array) -> Any:
        examples = [operand.example() for operand in outputs]
        return pallas_call(kernel, body, arrays, examples, programs=2, interpret=False)

    specs = [Output((), jnp.int32)] * count + [operand.example() for operand in inputs]
    with compat.kernel_lowering():
        text = compat.lower_to_triton(call, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in specs])
    for index in range(count):
        text = _pass_by_value(text, f"%arg{index}")
    return text


def _pass_by_value(text: str, argument: str) -> str:
    """Turns a pointer to an int32 that is only read into the int32. Pallas has only pointers."""
    text = _replace_once(text, rf"{argument}: !tt\.ptr<i32> {{[^}}]*}}", f"{argument}: i32")
    read = rf"(%\w+) = tt\.addptr {argument}, (%c0_i32\w*) : .*\n\s*(%\w+) = tt\.load \1 : .*"
    if re.search(rf"{argument}\b(?!:)", text):
        text = _replace_once(text, read, rf"\3 = arith.addi {argument}, \2 : i32")
    return text


def _replace_once(text: str, pattern: str, replacement: str) -> str:
    text, count = re.subn(pattern, replacement, text)
    if count != 1:
        raise RuntimeError(f"JAX {jax.__version__} lowers a kernel's sizes in an unknown way")
    return text
