"""A launch's kernel in a form that runs without XLA, for any leading dimensions and sizes.

Its arguments are then the sizes, the input pointers and the output pointers.
"""

from pallas_kernels.runtime.lowering.memory import ALIGNMENT
from pallas_kernels.runtime.standalone.mosaic import MosaicModule, TensorMap, mosaic_module
from pallas_kernels.runtime.standalone.operand import Operand
from pallas_kernels.runtime.standalone.triton import triton_ir

__all__ = ["ALIGNMENT", "MosaicModule", "Operand", "TensorMap", "mosaic_module", "triton_ir"]
