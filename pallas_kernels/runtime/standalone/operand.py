"""What a kernel that serves any length knows of its arrays."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.runtime.lowering.memory import is_wide, narrow_elements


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
        rows = narrow_elements(self.dtype) // math.prod(self.trailing) + self.wide
        return jax.ShapeDtypeStruct((rows, *self.trailing), self.dtype)
