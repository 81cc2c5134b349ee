"""Registers every declared op. `_ops.pyi` has their signatures, and `make stubs` writes that."""

from typing import Any

from q7x2_jax._core.declaration import DECLARATIONS, Declaration
from torch_bridge._core.definition import Definition
from torch_bridge._core.register import register


def _register(declaration: Declaration) -> Any:
    name = f"q7x2::{'_' * declaration.is_private}{declaration.name}"
    op = register(Definition(name, declaration.function, declaration.describe, declaration))
    text = (op.__doc__ or "").split("Example:")[0]
    op.__doc__ = f"`q7x2_jax.{declaration.name}` on tensors.\n\n    {text}"
    return op


globals().update({name: _register(x) for name, x in DECLARATIONS.items() if x.in_torch})
__all__ = [name for name, x in DECLARATIONS.items() if not x.is_private]
