"""What a kernel that serves any length knows of its arrays."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from pallas_kernels.launch import Output

ALIGNMENT = 16  # Bytes. Each array must start at a multiple of this.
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
