"""What a kernel that serves any length knows of its arrays."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.lowering.memory import NARROW_BYTES, is_wide


@dataclass(frozen=True)
class Operand:
    """All that compiled code knows of an array."""

    trailing: tuple[int, ...]
    dtype: Any
    wide: bool

    @classmethod
    def of(cls, array: Any) -> "Operand":
        return cls(tuple(array.shape[1:]), jnp.dtype(array.dtype), is_wide(array))

    def example(self) -> jax.ShapeDtypeStruct:
        row_bytes = math.prod(self.trailing) * self.dtype.itemsize
        shape = NARROW_BYTES // row_bytes + self.wide, *self.trailing
        return jax.ShapeDtypeStruct(shape, self.dtype)
