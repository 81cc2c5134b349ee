"""Rounding to TF32: float32 with 10 mantissa bits. Kernels and plain JAX both use it.

It works on the bits, since a device may flush subnormals in arithmetic. A carry out of the mantissa
raises the exponent, and from the largest values reaches infinity, just as rounding should.
"""

import jax.numpy as jnp
from jax import Array, lax

_DROPPED = 13
_HALF = 1 << (_DROPPED - 1)
_KEPT = -(1 << _DROPPED)
_QUIET_NAN = 0x7FC00000


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def nearest(x: Array, ties: str) -> Array:
    """The nearest TF32 value. A NaN keeps all its bits."""
    return from_bits(jnp.where(jnp.isnan(x), to_bits(x), _carried(x, ties) & _KEPT))


def operand(x: Array) -> Array:
    """Rounds an operand of the tensor cores to TF32, with ties to even.

    NaNs need care, since the tensor cores would read some of them as infinity.
    """
    return from_bits(jnp.where(jnp.isnan(x), _QUIET_NAN, _carried(x, "even") & _KEPT))


def quick_operand(x: Array) -> Array:
    """`operand` in two instructions, with ties away from 0. A NaN may become any number."""
    return from_bits(_carried(x, "away") & _KEPT)


def split(x: Array) -> tuple[Array, Array]:
    """Splits x into a TF32 value and a remainder. It truncates, since rounding could overflow."""
    high = from_bits(jnp.where(jnp.isnan(x), _QUIET_NAN, to_bits(x) & _KEPT))
    return high, x - high


def _carried(x: Array, ties: str) -> Array:
    bits = to_bits(x)
    return bits + (_HALF if ties == "away" else _HALF - 1 + ((bits >> _DROPPED) & 1))
