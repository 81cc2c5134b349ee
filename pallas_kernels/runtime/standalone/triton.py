"""A Triton kernel as IR that takes its sizes by value."""

from collections.abc import Sequence

from pallas_kernels.runtime import compat
from pallas_kernels.runtime.launch import Kernel, LeafKind
from pallas_kernels.runtime.lowering.kernel import triton_module
from pallas_kernels.runtime.standalone.operand import Operand


def triton_ir(kernel: Kernel, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> str:
    """The kernel as a function of its sizes (int32), its input pointers and its output ones."""
    reads, writes = ([operand.example() for operand in side] for side in (inputs, outputs))
    with compat.kernel_lowering():
        return triton_module(
            kernel.name,
            kernel.run,
            reads,
            writes,
            kernel.leaves.count(LeafKind.SIZE),
            kernel.same_bits,
        )
