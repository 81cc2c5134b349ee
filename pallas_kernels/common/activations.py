"""Elementwise functions of float32 tiles, with their derivatives."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.runtime.interpreter import unfused

Divide = Callable[[Any, Array], Array]


def sigmoid(x: Array, divide: Divide = operator.truediv) -> Array:
    return divide(1, 1 + jnp.exp2(x * -math.log2(math.e)))  # exp2 is one instruction, unlike exp.


def softplus(x: Array, divide: Divide = operator.truediv) -> Array:
    """`log(1 + e)` is `2·atanh(s)` with `s = e / (2 + e) ≤ 1/3`, whose series is short."""
    e = jnp.exp2(jnp.abs(x) * -math.log2(math.e))
    s = divide(e, 2 + e)
    series: Any = 2 / 13
    for power in range(11, 0, -2):
        series = unfused(series * (s * s)) + 2 / power
    return jnp.maximum(x, 0.0) + unfused(s * series)


def activate(name: str | None, x: Array) -> tuple[Array, Array]:
    """`"silu"`, `"sigmoid"` or None at x, and its slope there."""
    if name is None:
        return x, jnp.ones_like(x)
    s = sigmoid(x)
    return (s, s * (1 - s)) if name == "sigmoid" else (x * s, s * (1 + x * (1 - s)))
