"""Patch embedding, and the rounding of its operands."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2_jax._ops.common.reference import wide_dtype


def patch_embed(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    precision: str = "tf32",
    flatten: bool = True,
) -> Array:
    """A convolution whose stride is its kernel, with the channels last in its result."""
    wide = wide_dtype(x)
    operands = x.astype(wide), weight.astype(wide)
    if precision == "tf32" or x.dtype != wide:
        operands = round_tf32(operands[0]), round_tf32(operands[1])
    y = lax.conv_general_dilated(*operands, weight.shape[2:], "VALID", precision="highest")
    y = (jnp.moveaxis(y, 1, -1) + (0 if bias is None else bias)).astype(x.dtype)
    return y.reshape(len(y), math.prod(y.shape[1:-1]), len(weight)) if flatten else y


def round_tf32(x: Array, *, ties: str = "even") -> Array:
    """The nearest value with 10 mantissa bits to x as a float32. Its derivative is 1."""
    return _round(jnp.asarray(x).astype(jnp.float32), ties).astype(x.dtype)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _round(x: Array, ties: str) -> Array:
    # Floats of one sign are in the order of their bits, and every 2¹³th is a TF32 value.
    below, rest = jnp.divmod(lax.bitcast_convert_type(x, jnp.uint32), 2**13)
    up = (rest > 2**12) | ((rest == 2**12) & ((below % 2 == 1) | (ties == "away")))
    return jnp.where(jnp.isnan(x), x, lax.bitcast_convert_type((below + up) * 2**13, jnp.float32))


_round.defjvp(lambda ties, x, dx: (_round(x[0], ties), dx[0]))
