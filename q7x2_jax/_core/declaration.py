"""The one declaration of each public op, and the registry of them.

An op's signature names its arguments and their axes, and `declare` adds each array's role. From
these follow the checks, the primitive's axes and sharding, the torch op with its padding and its
DTensor rules, and the cost model's lookup.
"""

import enum
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import NoneType, SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeVar

from jaxtyping import AbstractArray

from q7x2_jax._core.checks import Sizes, as_arrays, check_choice, check_flag, check_mask
from q7x2_jax._core.cost.work import Use, Work

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Role(enum.Enum):
    """What an array is to its op."""

    PARAMETER = enum.auto()  # Shared by all tokens, such as a weight. This is the default.
    TOKENS = enum.auto()  # Its leading axes count tokens.
    ACTIVATION = enum.auto()  # Tokens that share a dtype, and that `torch.autocast` casts.
    NORMALIZED = enum.auto()  # Tokens that cannot be padded with 0, which eps = 0 makes NaN.
    STATE = enum.auto()  # A row for each sequence, or a pool if the call has SLOTS.
    TABLE = enum.auto()  # Rows that POSITIONS look up. It has no gradient.
    OFFSETS = enum.auto()  # The bounds of packed sequences.
    LENGTHS = enum.auto()  # Of the sequences that lie end to end on the first axis.
    SLOTS = enum.auto()  # An index into the pool for each sequence.
    POSITIONS = enum.auto()  # They broadcast to the tokens.
    MASK = enum.auto()  # `[B, ..., S]`, of which the last columns belong to the tokens.
    IDS = enum.auto()  # `[B, T]` segment ids, in which 0 is padding.

    @property
    def is_index(self) -> bool:
        return self.value >= Role.OFFSETS.value

    @property
    def has_gradient(self) -> bool:
        return not self.is_index and self is not Role.TABLE


class ArrayArgument(NamedTuple):
    """An array argument. An axis such as `*rows` stands for any number of axes."""

    axes: tuple[str, ...]
    role: Role
    is_optional: bool


@dataclass(frozen=True, eq=False)
class Declaration:
    """A public op.

    Attributes:
        function: The op, with its checks.
        operands: Its array arguments by name.
        result_axes: The axes of each result.
        results: Takes the axes' sizes and the call's arguments, as attributes. It makes the checks
            that axes and roles do not imply, and returns a `Spec` in place of each result.
        after: By an array's name, a check of the same form that must precede the later arrays'.
        cost: The work of one pass, for the cost model.
        cost_variants: What the formula may add to the op's kind, after a slash.
        token_axes: How many leading axes of the first array count independent tokens. A negative
            number counts the axes that do not, and None stands for all.
        has_kernels: Whether a call consists of kernel launches on an NVIDIA GPU.
        is_private: Whether only q7x2's layers call it.
    """

    function: Callable[..., Any]
    operands: Mapping[str, ArrayArgument]
    result_axes: tuple[tuple[str, ...], ...]
    results: Callable[[Sizes, Any], Any]
    after: Mapping[str, Callable[[Sizes, Any], Any]] = field(default_factory=dict)
    cost: Callable[[Use], Work] | None = None
    cost_variants: tuple[str, ...] = ()
    token_axes: int | None = 2
    has_kernels: bool = True
    is_private: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def with_role(self, role: Role) -> str | None:
        """The name of the first array that has it."""
        return next((name for name, x in self.operands.items() if x.role is role), None)

    def describe(self, *args: Any, **kwargs: Any) -> Any:
        """Checks a call, and returns its results' specs. It reads values only from the host."""
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        sizes = self._check_arrays(bound.arguments)
        for name, parameter in self.signature.parameters.items():
            if parameter.annotation is bool:
                check_flag(name, bound.arguments[name])
            elif choices := _choices(parameter.annotation):
                check_choice(name, bound.arguments[name], choices)
        return self.results(sizes, SimpleNamespace(**bound.arguments))

    def _check_arrays(self, given: Mapping[str, Any]) -> Sizes:
        sizes, activation = Sizes(), None
        for name, (axes, role, is_optional) in self.operands.items():
            if (x := given[name]) is None and is_optional:
                continue
            if role is Role.ACTIVATION:
                sizes.floats(name, x, " ".join(axes), like=activation)
                activation = x
            elif role in (Role.LENGTHS, Role.IDS):
                sizes.integers(name, x, " ".join(axes))
            elif role is Role.MASK:
                check_mask(x, sizes["B"], sizes["T"])
            elif not role.is_index and role is not Role.STATE:
                sizes.floats(name, x, " ".join(axes))
            if name in self.after:
                self.after[name](sizes, SimpleNamespace(**given))
        if state := self.with_role(Role.STATE):
            offsets, slots = (
                given.get(self.with_role(x) or "") for x in (Role.OFFSETS, Role.SLOTS)
            )
            axes, _, is_optional = self.operands[state]
            sizes.packing(offsets)
            if slots is not None:
                sizes.pool(state, given[state], " ".join(axes[1:]), slots)
            elif given[state] is not None or not is_optional:
                sizes.floats(state, given[state], " ".join(axes))
        return sizes


DECLARATIONS: dict[str, Declaration] = {}
"""Every op by name. Importing an op's module adds it."""


def declare(
    results: Callable[[Sizes, Any], Any], roles: Mapping[Role, str], **traits: Any
) -> Callable[[_Function], _Function]:
    """Registers an op, and checks its arguments before each call.

    Args:
        results: As in `Declaration`, and so are the `traits`.
        roles: For each role, the names of the arrays that have it, between spaces.
    """
    role_of = {name: role for role, names in roles.items() for name in names.split()}

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = (
                as_arrays(*args),
                dict(zip(kwargs, as_arrays(*kwargs.values()), strict=True)),
            )
            declaration.describe(*args, **kwargs)
            return function(*args, **kwargs)

        signature = inspect.signature(function)
        operands = {
            name: ArrayArgument(axes, role_of.get(name, Role.PARAMETER), x.default is None)
            for name, x in signature.parameters.items()
            if (axes := _axes(x.annotation)) is not None
        }
        if unknown := role_of.keys() - operands.keys():
            raise TypeError(f"{function.__name__} has no array named {min(unknown)}")
        returns = signature.return_annotation
        members = typing.get_args(returns) if typing.get_origin(returns) is tuple else [returns]
        made = tuple(_axes(x) or () for x in members)
        declaration = Declaration(checked, operands, made, results, **traits)
        DECLARATIONS[function.__name__] = declaration
        return checked

    return decorate


def _axes(annotation: Any) -> tuple[str, ...] | None:
    """The axes of `Float[Array, "B T"]` or the like, which may be optional. None for no array."""
    for member in (annotation, *typing.get_args(annotation)):
        if isinstance(member, type) and issubclass(member, AbstractArray):
            return tuple(member.dim_str.split())  # jaxtyping has no public way to read it.
    return None


def _choices(annotation: Any) -> tuple[Any, ...]:
    """The values of a `Literal`, which may be optional."""
    members = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return members
    if len(members) == 2 and members[1] is NoneType and (own := _choices(members[0])):
        return (*own, None)
    return ()
