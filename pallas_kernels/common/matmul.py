"""Matmuls of tiles in Triton kernels, at each precision."""

import enum

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.common import tf32


class Matmul(enum.Enum):
    """How the tensor cores multiply two tiles. Sums are always float32."""

    BF16 = enum.auto()  # If the right operand is float16, the left one is scaled to fit float16.
    F16 = enum.auto()
    TF32 = enum.auto()
    TF32X3 = enum.auto()  # Three TF32 matmuls, which come close to float32.

    @classmethod
    def of(cls, dtype: jnp.dtype) -> "Matmul":
        """The one that keeps the precision of such operands."""
        return {"bfloat16": cls.BF16, "float16": cls.F16}.get(dtype.name, cls.TF32X3)

    @property
    def dtype(self) -> DTypeLike:
        return {Matmul.BF16: jnp.bfloat16, Matmul.F16: jnp.float16}.get(self, jnp.float32)

    def with_remainder(self, x: Array) -> tuple[Array, Array]:
        """Splits float32 `x` into its value rounded to the operand dtype, and the remainder."""
        rounded = x.astype(self.dtype)
        return rounded, (x - rounded.astype(jnp.float32)).astype(self.dtype)

    def __call__(self, a: Array, b: Array) -> Array:
        if self is Matmul.BF16 and b.dtype == jnp.float16:
            return plain_dot(a, b) if a.dtype == b.dtype else _scaled_dot(a.astype(jnp.float32), b)
        a, b = a.astype(self.dtype), b.astype(self.dtype)
        if self is Matmul.TF32:
            return plain_dot(tf32.operand(a), tf32.operand(b))
        if self is not Matmul.TF32X3:
            return plain_dot(a, b)
        (a_high, a_low), (b_high, b_low) = _split_tf32(a), _split_tf32(b)
        return plain_dot(a_low, b_high) + plain_dot(a_high, b_low) + plain_dot(a_high, b_high)


def plain_dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def _scaled_dot(a: Array, b: Array) -> Array:
    """A float16 matmul for any float32 `a`: powers of two bring each row's peak near 2¹⁴."""
    peak = tf32.to_bits(jnp.max(jnp.abs(a), axis=1, keepdims=True))
    exponent = jnp.maximum(peak >> 23, 15) - 14  # With float32's bias of 127.
    down, up = (tf32.from_bits(e << 23) for e in (254 - exponent, exponent))
    return plain_dot((a * down).astype(b.dtype), b) * up


def _split_tf32(x: Array) -> tuple[Array, Array]:
    high = tf32.from_bits(tf32.to_bits(x) & ~0x1FFF)
    return high, x - high
