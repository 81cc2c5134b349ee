"""Warns of the gradients with which training would lose its updates.

bfloat16 has 8 significant bits. A weight of 0.02 thus cannot move by less than 6e-5, which is
several times a usual learning rate for fine-tuning. float16 has nothing below 6e-8, and the
activations' gradients of a large batch's mean loss are about that small.
"""

import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_IN_PARAMETERS = (
    "the model's parameters have 16 bits, in which most of an optimizer's updates round to "
    'nothing. To train it, load it with param_dtype="float32", dtype="bfloat16", or keep float32 '
    "copies in the optimizer."
)
_IN_ACTIVATIONS = (
    "the model's activations are float16, in which small gradients round to nothing. To train it, "
    'load it with dtype="bfloat16", or scale the loss.'
)


def watched(model: Any) -> Any:
    """The same model. Differentiating an array of it warns, if that may lose updates."""

    def watch(x: Array) -> Array:
        if x.dtype.itemsize == 2:
            return _warning(_IN_PARAMETERS, x)
        return _warning(_IN_ACTIVATIONS, x) if model.options.dtype == jnp.float16 else x

    return jax.tree.map(watch, model)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _warning(message: str, x: Array) -> Array:
    return x


@_warning.defjvp
def _(message: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    warnings.warn(message, stacklevel=1)
    return primals[0], tangents[0]
