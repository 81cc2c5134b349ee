"""Refuses to differentiate 16-bit parameters, since an optimizer's updates would be lost in them.

bfloat16 has 8 significant bits. A weight of 0.02 thus cannot move by less than 6e-5, which is
several times a usual learning rate for fine-tuning.
"""

from typing import NoReturn, TypeVar

import jax
from jax import Array

Module = TypeVar("Module")


def without_16bit_gradients(module: Module) -> Module:
    """The same module. Differentiating it raises, unless its 16-bit arrays are held constant."""
    return jax.tree.map(lambda x: _constant(x) if x.dtype.itemsize == 2 else x, module)


@jax.custom_jvp
def _constant(x: Array) -> Array:
    return x


@_constant.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> NoReturn:
    raise ValueError(
        f"the model's parameters are {primals[0].dtype}, in which most of an optimizer's updates "
        'would round to nothing. To train it, load it with param_dtype="float32", '
        'dtype="bfloat16". If your optimizer keeps float32 copies of its own, pass '
        "allow_16bit_gradients=True"
    )
