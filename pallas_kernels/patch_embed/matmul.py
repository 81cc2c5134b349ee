"""Matmuls of tiles at each precision."""

import enum
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.common import tf32
from pallas_kernels.runtime.launch import Index

_Carry = TypeVar("_Carry")


class Precision(enum.Enum):
    """What a matmul keeps of an operand."""

    TF32 = "tf32"
    TF32X3 = "tf32x3"
    FLOAT32 = "float32"


def dot(a: Array, b: Array, precision: lax.Precision = lax.Precision.DEFAULT) -> Array:
    """`a·bᵀ`, summed in float32."""
    contracted = ((1,), (1,)), ((), ())
    return lax.dot_general(a, b, contracted, precision, preferred_element_type=jnp.float32)


def is_native(a_dtype: DTypeLike, b_dtype: DTypeLike) -> bool:
    """Whether the tensor cores take both operands as they are."""
    return a_dtype == b_dtype and a_dtype != jnp.float32


def multiply(a: Array, b: Array, precision: Precision) -> Array:
    """`a·bᵀ`."""
    if is_native(a.dtype, b.dtype):
        return dot(a, b)
    if precision is Precision.FLOAT32:
        return dot(a.astype(jnp.float32), b.astype(jnp.float32), lax.Precision.HIGHEST)
    keep = precision is Precision.TF32X3
    (a, a_low), (b, b_low) = _parts(a, keep), _parts(b, keep)
    small = [dot(p, q) for p, q in ((a_low, b), (a, b_low)) if p is not None and q is not None]
    if not small:
        return dot(a, b)
    # An infinite operand makes the small terms NaN, or infinite with either sign.
    correction = sum(small[1:], small[0])
    return jnp.where(jnp.abs(correction) < jnp.inf, correction, 0.0) + dot(a, b)


def _parts(x: Array, keep: bool) -> tuple[Array, Array | None]:
    if x.dtype != jnp.float32:  # Every 16-bit value is a TF32 value.
        return x.astype(jnp.float32), None
    return tf32.split(x) if keep else (tf32.operand(x), None)


def accumulate(steps: Index, step: Callable[[Index, _Carry], _Carry], zero: _Carry) -> _Carry:
    """A loop over the contracted axis. A single step stays clear of the software pipeline."""
    if isinstance(steps, int) and steps == 1:
        return step(0, zero)
    return lax.fori_loop(0, steps, step, zero)
