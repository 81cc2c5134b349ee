"""An op as the bridge sees it, and the JAX functions that it derives from that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from q7x2_jax._core.checks import Spec
from q7x2_jax._core.declaration import Declaration, Role
from torch_bridge._core.signature import Signature


@dataclass(frozen=True, eq=False)
class Definition:
    """What it takes to make a torch op of a JAX function.

    Attributes:
        name: `"namespace::name"`.
        function: Returns an array or a tuple of them, in which some may be None.
        describe: Takes the function's arguments, with a `Spec` for each array. It checks them, and
            returns a `Spec` in place of each result. Sizes may be torch's symbolic ones. Indices
            and masks on a CPU come as NumPy arrays, so that their values can be checked.
        declaration: A built-in op's. Nothing is known of a user's op but its signature.
    """

    name: str
    function: Callable[..., Any]
    describe: Callable[..., Any]
    declaration: Declaration | None = None

    @property
    def has_kernels(self) -> bool:
        return self.declaration is not None and self.declaration.has_kernels

    @property
    def has_gradient(self) -> bool:
        is_offered = self.declaration is None or self.declaration.has_gradient
        return is_offered and any(role.has_gradient for role in self.roles)

    @cached_property
    def roles(self) -> list[Role]:
        """The role of each tensor."""
        if self.declaration is None:
            return [Role.PARAMETER] * len(self.signature.tensors)
        return [x.role for x in self.declaration.operands.values()]

    @cached_property
    def pools(self) -> list[int]:
        """The states that are updated in place when slots are given. They are the last results."""
        states = [i for i, role in enumerate(self.roles) if role is Role.STATE]
        return states if Role.SLOTS in self.roles else []

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.function)

    @cached_property
    def _slots_position(self) -> int:
        return self.roles.index(Role.SLOTS)

    @cached_property
    def segments_position(self) -> int | None:
        """Where the segment ids are, if the op takes them in place of offsets."""
        return self.roles.index(Role.IDS) if {Role.IDS, Role.OFFSETS} <= {*self.roles} else None

    def updated_pools(self, tensors: Sequence[Any]) -> list[int]:
        """The positions of the tensors that a call writes to."""
        return self.pools if self.pools and tensors[self._slots_position] is not None else []

    def results(self, arrays: Sequence[Any], options: Sequence[Any]) -> tuple[list[Spec], Any]:
        """The results' specs, and the tree that they are the leaves of."""
        described = self.signature.call(self.describe, arrays, options)
        return jax.tree.flatten(described, is_leaf=lambda x: isinstance(x, Spec))


class Job(NamedTuple):
    """An op's forward or backward pass, as a hashable JAX function from arrays to a list of them.

    The forward pass takes the op's tensors. The backward pass takes a cotangent for each result
    after them, and returns the gradients that are `wanted`. It starts again from the inputs; what
    the gradients do not need of the forward pass is dead code.
    """

    definition: Definition
    options: tuple[Any, ...]
    wanted: tuple[bool, ...] | None = None

    def __call__(self, *arrays: Any) -> list[Any]:
        if self.wanted is None:
            return self._forward(arrays)
        inputs, cotangents = arrays[: len(self.wanted)], arrays[len(self.wanted) :]
        pairs = list(zip(inputs, self.wanted, strict=True))

        def of_wanted(*chosen: Any) -> list[Any]:
            supply = iter(chosen)
            results = self._forward([next(supply) if want else x for x, want in pairs])
            return [x for x in results if jnp.issubdtype(x.dtype, jnp.floating)]

        _, pull_back = jax.vjp(of_wanted, *(x for x, want in pairs if want))
        return list(pull_back([x for x in cotangents if x is not None]))

    def _forward(self, inputs: Sequence[Any]) -> list[Any]:
        definition = self.definition
        return jax.tree.leaves(definition.signature.call(definition.function, inputs, self.options))

    @property
    def names(self) -> list[str]:
        return self.definition.signature.tensor_names


def static(options: Sequence[Any]) -> tuple[Any, ...]:
    """Options as the dispatcher passes them, made hashable."""
    return tuple([tuple(x) if type(x) is list else x for x in options])
