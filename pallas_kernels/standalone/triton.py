"""A Triton kernel as IR that takes its sizes by value."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import compat
from pallas_kernels.launch import Kernel, Output, Ref, Role, pallas_call
from pallas_kernels.standalone.operand import Operand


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
