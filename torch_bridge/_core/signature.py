"""Reads a torch schema off the signature of a JAX function."""

import functools
import inspect
import numbers
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import torch
from jaxtyping import AbstractArray
from torch import Tensor

_SCALARS = {bool: "bool", int: "int", float: "float", str: "str"}
_PYTHON_TYPES: dict[str, Any] = {
    "Tensor": Tensor,
    "bool": bool,
    "int": numbers.Integral,
    "float": numbers.Real,
    "str": str,
}
_EMPTY = inspect.Parameter.empty


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # As a schema spells it: "Tensor", "float?", "int[]".
    default: Any
    keyword_only: bool

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("Tensor")

    @property
    def plain_types(self) -> tuple[Any, ...]:
        kind = self.type.removesuffix("?")
        scalars = tuple(python for python, name in _SCALARS.items() if name == kind)
        own = (Tensor, torch.nn.Parameter) if self.is_tensor else scalars
        return (*own, types.NoneType) if self.type.endswith("?") else own

    def accepts(self, value: Any) -> bool:
        if value is None:
            return self.type.endswith("?")
        kind = self.type.removesuffix("?")
        return isinstance(value, (tuple, list) if kind.endswith("[]") else _PYTHON_TYPES[kind])

    def declare(self, *, written: Sequence[str], default: bool = False) -> str:
        text = f"{self.type} {self.name}"
        if self.name in written:
            text = text.replace("Tensor", f"Tensor({'ab'[written.index(self.name)]}!)", 1)
        if not default or self.default is _EMPTY:
            return text
        return f"{text}={list(self.default) if isinstance(self.default, tuple) else self.default!r}"


class Signature:
    """A function's parameters, split into tensors and static options.

    A parameter is a tensor if its annotation is an array type. Without a known annotation, a
    positional one is a tensor, and a keyword-only one is an option of its default's type.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.python = inspect.signature(function)
        self.parameters = [_read(function, p) for p in self.python.parameters.values()]
        self.tensors = [p for p in self.parameters if p.is_tensor]
        self.options = [p for p in self.parameters if not p.is_tensor]
        self.tensor_names = [p.name for p in self.tensors]
        self.option_names = [p.name for p in self.options]
        self._positional = [p.name for p in self.parameters if not p.keyword_only]
        self._defaults = {p.name: p.default for p in self.parameters if p.default is not _EMPTY}
        self.returns = _returns(_resolve(function, self.python.return_annotation))
        self._plain_types = {p.name: p.plain_types for p in self.parameters}
        self._required = self._plain_types.keys() - self._defaults.keys()
        self._is_plain = functools.lru_cache(maxsize=256)(self._has_plain_types)
        if not self.tensors:
            raise TypeError(f"{function.__name__} must take at least one array")

    def public_arguments(self, written: Sequence[str]) -> str:
        """The arguments of a schema that is called just as the function is."""
        parts = [p.declare(written=written, default=True) for p in self.parameters]
        if len(self._positional) < len(parts):
            parts.insert(len(self._positional), "*")
        return ", ".join(parts)

    def private_arguments(self, written: Sequence[str] = ()) -> str:
        """Tensors and then options, all by position, as torch needs for a custom gradient."""
        return ", ".join(p.declare(written=written) for p in self.tensors + self.options)

    def split(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        """The tensors and options of a call that matches the signature."""
        values = self._defaults | kwargs
        values.update(zip(self._positional, args, strict=False))
        return [values[n] for n in self.tensor_names], [values[n] for n in self.option_names]

    def is_plain_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the call is well formed, with nothing for the dispatcher to convert."""
        return self._is_plain(tuple(kwargs), *map(type, args), *map(type, kwargs.values()))

    def _has_plain_types(self, keywords: tuple[str, ...], *types: type) -> bool:
        names = *self._positional[: len(types) - len(keywords)], *keywords
        given = dict(zip(names, types, strict=False))
        return (
            len(given) == len(types)
            and self._required <= given.keys()
            and all(x in self._plain_types.get(name, ()) for name, x in given.items())
        )

    def check_types(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Raises a TypeError for a call that does not match the schema."""
        given = self.python.bind(*args, **kwargs).arguments
        for parameter in self.parameters:
            if parameter.name in given and not parameter.accepts(given[parameter.name]):
                wanted = parameter.type.replace("?", " or None")
                raise TypeError(
                    f"{parameter.name} must be of type {wanted}, got "
                    f"{type(given[parameter.name]).__name__}"
                ) from None

    def common_place(self, what: str, values: Sequence[Any]) -> Any:
        """The device or mesh that all tensors are on, given each one's or None."""
        pairs = zip(self.tensor_names, values, strict=False)
        given = [(name, x) for name, x in pairs if x is not None]
        if not given:
            raise TypeError(f"at least one of {', '.join(self.tensor_names)} must be a tensor")
        first, place = given[0]
        for name, other in given:
            if other != place:
                raise ValueError(f"{name} must be on {first}'s {what}, {place}, got {other}")
        return place

    def call(
        self, function: Callable[..., Any], tensors: Sequence[Any], options: Sequence[Any]
    ) -> Any:
        values = dict(zip(self.tensor_names + self.option_names, (*tensors, *options), strict=True))
        positional = [values.pop(name) for name in self._positional]
        return function(*positional, **values)


def _read(function: Callable[..., Any], parameter: inspect.Parameter) -> Parameter:
    where = f"{function.__name__}'s parameter {parameter.name}"
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise TypeError(f"{where} must be a single argument: a torch op has a fixed signature")
    keyword_only, default = parameter.kind is parameter.KEYWORD_ONLY, parameter.default
    annotation, optional = _without_none(_resolve(function, parameter.annotation))
    kind = _schema_type(annotation)
    if kind is None:
        kind = _type_of_value(default) if keyword_only else "Tensor"
    if kind is None:
        raise TypeError(
            f"{where} is a static option, so it needs an annotation or a default that is a bool, "
            "int, float or str, or a tuple of one of those"
        )
    if kind == "Tensor" and default is not None and default is not _EMPTY:
        raise TypeError(
            f"{where} is an array, whose only default is None. Is it meant to follow *?"
        )
    return Parameter(
        parameter.name, kind + "?" * (optional or default is None), default, keyword_only
    )


def _returns(annotation: Any) -> str:
    """The results in a schema; `Any` unless they are annotated as one array or a fixed tuple."""
    if _schema_type(annotation) == "Tensor":
        return "Tensor"
    members = [_without_none(x) for x in typing.get_args(annotation)]
    is_tuple = typing.get_origin(annotation) is tuple and len(members) > 1
    if is_tuple and all(_schema_type(x) == "Tensor" for x, _ in members):
        return f"({', '.join('Tensor' + '?' * optional for _, optional in members)})"
    return "Any"


def _resolve(function: Callable[..., Any], annotation: Any) -> Any:
    if not isinstance(annotation, str):
        return annotation
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, inspect.unwrap(function).__globals__)["it"]
    except NameError:  # It was imported for type checkers only.
        return _EMPTY


def _without_none(annotation: Any) -> tuple[Any, bool]:
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return annotation, False
    members = typing.get_args(annotation)
    return next(x for x in members if x is not types.NoneType), types.NoneType in members


def _schema_type(annotation: Any) -> str | None:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return _type_of_value(arguments[0])
    if origin in (tuple, list, Sequence) and arguments and arguments[0] in _SCALARS:
        return f"{_SCALARS[arguments[0]]}[]"
    if isinstance(annotation, type) and issubclass(annotation, (jax.Array, AbstractArray)):
        return "Tensor"
    return _SCALARS.get(annotation)


def _type_of_value(value: Any) -> str | None:
    if isinstance(value, tuple | list) and value and type(value[0]) in _SCALARS:
        return f"{_SCALARS[type(value[0])]}[]"
    return _SCALARS.get(type(value))
