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

from pallas_kernels.common.slots import SlotIndices
from q7x2_jax._core.checks import (
    Sizes,
    as_arrays,
    check_choice,
    check_flag,
    check_mask,
    check_segments_alone,
)
from q7x2_jax._core.cost.work import Use, Work
from q7x2_jax._core.pool_checks import NAMES, check_no_pool, check_pool_use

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
    PARENTS = enum.auto()  # For each of those, the earlier one that it continues.
    LENGTHS = enum.auto()  # Of the sequences that lie end to end on the first axis.
    SLOTS = enum.auto()  # The slots of the pool that each sequence writes.
    STARTS = enum.auto()  # The slot that it starts from.
    SNAPSHOT_AT = enum.auto()  # The number of its tokens after which it takes a snapshot.
    SNAPSHOTS = enum.auto()  # The slot for that.
    ACCEPTED = enum.auto()  # How many tokens of its last speculative step count.
    POSITIONS = enum.auto()  # They broadcast to the tokens.
    MASK = enum.auto()  # `[B, ..., S]`, of which the last columns belong to the tokens.
    IDS = enum.auto()  # `[B, T]` segment ids, in which 0 is padding.

    @property
    def is_index(self) -> bool:
        return self.value >= Role.OFFSETS.value

    @property
    def has_gradient(self) -> bool:
        return not self.is_index and self is not Role.TABLE


POOL_ROLES = Role.SLOTS, Role.STARTS, Role.SNAPSHOT_AT, Role.SNAPSHOTS
"""In the order of `SlotIndices`."""

# These arguments mean the same in every op that has them.
_USUAL_ROLES = {
    "initial_state": Role.STATE,
    "cu_seqlens": Role.OFFSETS,
    "parents": Role.PARENTS,
    "segment_ids": Role.IDS,
    **dict(zip(NAMES, POOL_ROLES, strict=True)),
}


class ArrayArgument(NamedTuple):
    """An array argument. An axis such as `*rows` stands for any number of axes.

    `shorter` is a second form that it may take, with only the first few of its axes.
    """

    axes: tuple[str, ...]
    role: Role
    is_optional: bool
    shorter: tuple[str, ...] | None = None

    def axes_for(self, array: Any) -> str:
        is_short = self.shorter is not None and len(getattr(array, "shape", ())) < len(self.axes)
        return " ".join(self.shorter or () if is_short else self.axes)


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
        state_axes: Takes the call, and gives by name the states' axes that an option has changed.
        cost: The work of one pass, for the cost model.
        cost_variants: What the formula may add to the op's kind, after a slash.
        token_axes: How many leading axes of the first array count independent tokens. A negative
            number counts the axes that do not, and None stands for all. With 0, a call cannot
            be padded.
        has_gradient: Whether any call of it can be differentiated.
        has_kernels: Whether a call consists of kernel launches on an NVIDIA GPU.
        is_private: Whether only q7x2's layers call it.
        in_torch: Whether the bridge offers it.
    """

    function: Callable[..., Any]
    operands: Mapping[str, ArrayArgument]
    result_axes: tuple[tuple[str, ...], ...]
    results: Callable[[Sizes, Any], Any]
    after: Mapping[str, Callable[[Sizes, Any], Any]] = field(default_factory=dict)
    state_axes: Callable[[Any], Mapping[str, str]] = lambda call: {}
    cost: Callable[[Use], Work] | None = None
    cost_variants: tuple[str, ...] = ()
    token_axes: int | None = 2
    has_gradient: bool = True
    has_kernels: bool = True
    is_private: bool = False
    in_torch: bool = True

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
        for name, parameter in self.signature.parameters.items():
            if parameter.annotation is bool:
                check_flag(name, bound.arguments[name])
            elif choices := _choices(parameter.annotation):
                check_choice(name, bound.arguments[name], choices)
        sizes = self._check_arrays(bound.arguments)
        if self.with_role(Role.STATE):
            self._check_states(sizes, bound.arguments)
        return self.results(sizes, SimpleNamespace(**bound.arguments))

    def _check_arrays(self, given: Mapping[str, Any]) -> Sizes:
        sizes, activation = Sizes(), None
        for name, operand in self.operands.items():
            x, role = given[name], operand.role
            if x is None and operand.is_optional:
                continue
            if role is Role.ACTIVATION:
                sizes.floats(name, x, operand.axes_for(x), like=activation)
                activation = x
            elif role in (Role.LENGTHS, Role.IDS):
                sizes.integers(name, x, operand.axes_for(x))
            elif role is Role.MASK:
                check_mask(x, sizes["B"], sizes["T"])
            elif not role.is_index and role is not Role.STATE:
                sizes.floats(name, x, operand.axes_for(x))
            if name in self.after:
                self.after[name](sizes, SimpleNamespace(**given))
        return sizes

    def _check_states(self, sizes: Sizes, given: Mapping[str, Any]) -> None:
        offsets, *rest = (given.get(self.with_role(x) or "") for x in (Role.OFFSETS, *POOL_ROLES))
        indices = SlotIndices(*rest)
        sizes.packing(offsets)
        parents, ids = (given.get(self.with_role(x) or "") for x in (Role.PARENTS, Role.IDS))
        sizes.tree(parents, offsets, state_indices=indices.state)
        check_segments_alone(ids, offsets, state_indices=indices.state)
        for name, operand in self.operands.items():
            if operand.role is not Role.STATE:
                continue
            axes = self.state_axes(SimpleNamespace(**given)).get(name, " ".join(operand.axes))
            if indices.state is not None:
                if given[name] is None:
                    raise ValueError(f"state_indices needs a pool as {name}, got None")
                axes = "P " + axes.split(maxsplit=1)[1]
            if given[name] is not None or not operand.is_optional:
                sizes.floats(name, given[name], axes)
        if indices.state is None:
            check_no_pool(indices)
        else:
            by_token = self.operands[self.with_role(Role.SLOTS) or ""].shorter is not None
            check_pool_use(sizes, indices, offsets, by_token=by_token)


DECLARATIONS: dict[str, Declaration] = {}
"""Every op by name. Importing an op's module adds it."""


def declare(
    results: Callable[[Sizes, Any], Any], roles: Mapping[Role, str], **traits: Any
) -> Callable[[_Function], _Function]:
    """Registers an op, and checks its arguments before each call.

    Args:
        results: As in `Declaration`, and so are the `traits`.
        roles: For each role, the names of the arrays that have it, between spaces. Those in
            `_USUAL_ROLES` need no entry.
    """
    listed = {name: role for role, names in roles.items() for name in names.split()}
    role_of = _USUAL_ROLES | listed

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            args = as_arrays(*args)
            kwargs = dict(zip(kwargs, as_arrays(*kwargs.values()), strict=True))
            declaration.describe(*args, **kwargs)
            return function(*args, **kwargs)

        signature = inspect.signature(function)
        operands = {
            name: ArrayArgument(
                forms[-1], role_of.get(name, Role.PARAMETER), x.default is None, *forms[:-1]
            )
            for name, x in signature.parameters.items()
            if (forms := _forms(x.annotation))
        }
        if unknown := listed.keys() - operands.keys():
            raise TypeError(f"{function.__name__} has no array named {min(unknown)}")
        returns = signature.return_annotation
        members = typing.get_args(returns) if typing.get_origin(returns) is tuple else [returns]
        made = tuple((_forms(x) or [()])[-1] for x in members)
        declaration = Declaration(checked, operands, made, results, **traits)
        DECLARATIONS[function.__name__] = declaration
        return checked

    return decorate


def _forms(annotation: Any) -> list[tuple[str, ...]]:
    """The axes of each `Float[Array, "B T"]` or the like in an annotation, shortest first."""
    members = (annotation, *typing.get_args(annotation))
    arrays = [x for x in members if isinstance(x, type) and issubclass(x, AbstractArray)]
    # jaxtyping has no public way to read them.
    return sorted((tuple(x.dim_str.split()) for x in arrays), key=len)


def _choices(annotation: Any) -> tuple[Any, ...]:
    """The values of a `Literal`, which may be optional."""
    members = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return members
    if len(members) == 2 and members[1] is NoneType and (own := _choices(members[0])):
        return (*own, None)
    return ()
