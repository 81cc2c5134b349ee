"""Torch ops from users' own JAX functions."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import torch

from q7x2_jax._core.checks import Spec
from torch_bridge._core.definition import Definition
from torch_bridge._core.dtypes import jax_dtype, narrowed_dtype, torch_dtype
from torch_bridge._core.register import register
from torch_bridge._core.runtime import start_jax
from torch_bridge._core.signature import Signature


def jax_op(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns a JAX function of arrays into a registered torch op, with autograd.

    Positional parameters are tensors, which may be None where that is their default. Keyword-only
    ones are static options: a bool, int, float or str, or a tuple of one of those, as their
    annotation or default says. The function returns an array or a tuple of them. The backward pass
    runs what it needs of the function again, so only the inputs are kept for it.

    Args:
        name: `"namespace::name"`. The op is `torch.ops.namespace.name`, and replaces an earlier
            `jax_op` of that name.

    Example:
        >>> import jax.numpy as jnp, torch, torch_bridge
        >>> @torch_bridge.jax_op("example::soft_cap")
        ... def soft_cap(x, *, cap=30.0):
        ...     return cap * jnp.tanh(x / cap)
        >>> soft_cap(torch.tensor([0.0, 100.0]), cap=2.0)
        tensor([0., 2.])
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII)):
        raise ValueError(f'jax_op takes a name such as "mylib::my_op", got {name!r}')
    if name.startswith("q7x2::"):
        raise ValueError(f"the namespace q7x2 is taken; give {name!r} one of your own")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        describe = partial(_describe, function, Signature(function))
        return register(Definition(name, function, describe))

    return decorate


def _describe(
    function: Callable[..., Any], signature: Signature, /, *args: Any, **kwargs: Any
) -> Any:
    """The results' specs. As few of torch's symbolic sizes as JAX allows are fixed on the way."""
    start_jax()
    given, options = signature.split(args, kwargs)
    specs = [
        None if x is None else Spec(x.shape, jax_dtype(narrowed_dtype(name, torch_dtype(x.dtype))))
        for name, x in zip(signature.tensor_names, given, strict=True)
    ]
    trace = partial(_trace, function, signature, tuple(options))
    if any(isinstance(size, torch.SymInt) for x in specs if x for size in x.shape):
        for attempt in (_Symbols(), _Symbols(merge=True), _Symbols(merge=True, fix_last=True)):
            try:
                return attempt.evaluate(trace(attempt.name(specs)))
            except Exception:  # JAX has no one error for a size that it needs to know.
                continue
    return trace(tuple(x and Spec(tuple(map(int, x.shape)), x.dtype) for x in specs))


@lru_cache(maxsize=1024)
def _trace(
    function: Callable[..., Any],
    signature: Signature,
    options: tuple[Any, ...],
    specs: tuple[Any, ...],
) -> Any:
    """The results' specs, where a size is an int or the text of an expression."""
    scope = jax.export.SymbolicScope()

    def abstract(spec: Spec) -> jax.ShapeDtypeStruct:
        shape = jax.export.symbolic_shape(", ".join(map(str, spec.shape)), scope=scope)
        return jax.ShapeDtypeStruct(shape, spec.dtype)

    results = jax.eval_shape(
        lambda *arrays: signature.call(function, arrays, options),
        *(x and abstract(x) for x in specs),
    )
    members = results if isinstance(results, tuple | list) else [results]
    if not all(x is None or isinstance(x, jax.ShapeDtypeStruct) for x in members):
        raise TypeError(f"{function.__name__} must return an array or a flat tuple of arrays")
    return jax.tree.map(
        lambda x: Spec(tuple(n if isinstance(n, int) else str(n) for n in x.shape), x.dtype),
        results,
    )


class _Symbols:
    """Names torch's symbolic sizes for JAX. Comparing or converting one makes torch guard on it."""

    def __init__(self, *, merge: bool = False, fix_last: bool = False) -> None:
        self.merge, self.fix_last = merge, fix_last
        self.sizes: dict[str, Any] = {}

    def name(self, specs: Sequence[Spec | None]) -> tuple[Spec | None, ...]:
        shapes = [list(x.shape) if x else [] for x in specs]
        for shape in shapes:
            if self.fix_last and len(shape) > 1:  # A width, which functions often compute with.
                shape[-1] = int(shape[-1])
        fixed = {size for shape in shapes for size in shape if isinstance(size, int)}
        return tuple(
            x and Spec(tuple(self._name(size, fixed) for size in shape), x.dtype)
            for x, shape in zip(specs, shapes, strict=True)
        )

    def _name(self, size: Any, fixed: set[int]) -> int | str:
        if isinstance(size, int):
            return size
        if self.fix_last and any(size == other for other in fixed):
            return int(size)
        for name, known in self.sizes.items():
            if str(size) == str(known) or (self.merge and size == known):
                return name
        name = f"s{len(self.sizes)}"
        self.sizes[name] = size
        return name

    def evaluate(self, results: Any) -> Any:
        names = {
            "floordiv": lambda a, b: a // b,
            "mod": lambda a, b: a % b,
            "max": torch.sym_max,
            "min": torch.sym_min,
            "__builtins__": {},
        }

        def size(value: int | str) -> Any:
            # The text is an int, or JAX's own print of a polynomial in the names given above.
            return eval(str(value).replace("^", "**"), names, self.sizes)

        return jax.tree.map(
            lambda x: Spec(tuple(map(size, x.shape)), x.dtype),
            results,
            is_leaf=lambda x: isinstance(x, Spec),
        )
