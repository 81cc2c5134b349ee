"""dtypes and shapes across the two frameworks."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from q7x2_jax._core.checks import Spec


@cache
def jax_dtype(dtype: torch.dtype) -> Any:
    name = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, name):
        raise TypeError(f"JAX has no dtype like {dtype}")
    return jnp.dtype(getattr(jnp, name))


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, jnp.dtype(dtype).name)


def spec(tensor: Tensor | None) -> Spec | None:
    return None if tensor is None else Spec(tuple(tensor.shape), jax_dtype(tensor.dtype))


def autocast(x: Any) -> Any:
    """An activation as an op takes it under `torch.autocast`. Anything else stays as it is."""
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64):
        return x
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def narrowed_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which JAX holds a tensor. Integers may be narrowed, floats never."""
    held = torch_dtype(jax.dtypes.canonicalize_dtype(jax_dtype(dtype)))
    if held != dtype and (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(
            f"{name} is {dtype}, which JAX's 32-bit mode cannot hold. Convert it to {held}, or "
            'call jax.config.update("jax_enable_x64", True).'
        )
    return held


def narrow(name: str, tensor: Tensor, *, wait: bool = False) -> Tensor:
    """The tensor in the dtype in which JAX holds it.

    An integer that does not fit raises. On a GPU it saturates instead, unless the host may `wait`.
    """
    dtype = narrowed_dtype(name, tensor.dtype)
    if dtype == tensor.dtype:
        return tensor
    limits = torch.iinfo(dtype)
    if tensor.dtype == torch.uint64:  # torch cannot compare these.
        tensor = tensor.view(torch.int64)
        clamped = torch.where(tensor < 0, limits.max, tensor.clamp(max=limits.max))
    else:
        clamped = tensor.clamp(limits.min, limits.max)
    if (wait or not tensor.is_cuda) and not torch.equal(clamped, tensor):
        raise ValueError(
            f"{name} holds {tensor[clamped != tensor][0].item()}, which does not fit the {dtype} "
            "of JAX's 32-bit mode"
        )
    return clamped.to(dtype)
