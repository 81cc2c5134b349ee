"""Refuses the gradients with which training would lose its updates.

bfloat16 has 8 significant bits. A weight of 0.02 thus cannot move by less than 6e-5, which is
several times a usual learning rate for fine-tuning. float16 has nothing below 6e-8, and the
activations' gradients of a large batch's mean loss are about that small.
"""

from functools import partial
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

Module = TypeVar("Module")

_IN_PARAMETERS = (
    "the model's parameters have 16 bits, in which most of an optimizer's updates would round to "
    'nothing. To train it, load it with param_dtype="float32", dtype="bfloat16". If your optimizer '
    "keeps float32 copies of its own, pass allow_16bit_gradients=True"
)
_IN_ACTIVATIONS = (
    "the model's activations are float16, in which small gradients would round to nothing. To "
    'train it, load it with dtype="bfloat16". If you scale the loss, pass '
    "allow_16bit_gradients=True"
)


def without_16bit_gradients(module: Module, activations: DTypeLike) -> Module:
    """The same module. Differentiating an array of it raises, if that would lose updates."""

    def guard(x: Array) -> Array:
        if x.dtype.itemsize == 2:
            return _constant(_IN_PARAMETERS, x)
        return _constant(_IN_ACTIVATIONS, x) if activations == jnp.float16 else x

    return jax.tree.map(guard, module)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _constant(message: str, x: Array) -> Array:
    return x


@_constant.defjvp
def _(message: str, primals: tuple[Array], tangents: tuple[Array]) -> NoReturn:
    raise ValueError(message)
