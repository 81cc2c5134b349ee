"""Where the model's arrays lie on the current mesh.

Weights follow the model's `sharding`. Every mesh axis that does not cut the heads cuts the rows of
the batch. An axis of an array that its mesh axes do not divide stays whole. Without a mesh, nothing
here has an effect.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax

from q7x2_jax.nn._parameters import axis_names

Names = tuple[str, ...]


@dataclass(frozen=True)
class Placement:
    """The mesh axes of each role."""

    embed: Names = ()
    heads: Names = ()

    @classmethod
    def of(cls, sharding: Any) -> "Placement":
        roles = {role: axis_names(x) for role, x in (sharding or {}).items()}
        known = jax.sharding.get_abstract_mesh().axis_names
        for role, names in roles.items():
            if not set(names) <= set(known):
                raise ValueError(
                    f"sharding[{role!r}] must name axes of the mesh given to jax.set_mesh, which "
                    f"has {', '.join(known) or 'none'}, got {sharding[role]!r}"
                )
        return cls(**roles)

    def axes(self, role: str, size: int) -> Names | None:
        """The mesh axes that cut an axis of `size`, whose role is "embed", "heads" or "rows"."""
        mesh = jax.sharding.get_abstract_mesh()
        found: Names = ()
        free = [x for x in mesh.axis_names if x not in mesh.manual_axes]
        wanted = [x for x in free if x not in self.heads] if role == "rows" else getattr(self, role)
        for name in wanted:
            if name in free and size % math.prod(mesh.shape[x] for x in (*found, name)) == 0:
                found = (*found, name)
        return found or None

    def by_rows(self, x: Array) -> Array:
        """Keeps activations cut by rows, so that XLA gathers sharded weights and not those."""
        if jax.sharding.get_abstract_mesh().empty:
            return x
        return lax.with_sharding_constraint(x, jax.P(self.axes("rows", len(x))))


def on_each_device(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
    """For steps that need no other device's data, where XLA cannot see that."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.auto_axes:
        return function
    return jax.shard_map(
        function,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names={*mesh.auto_axes},
        check_vma=False,
    )


def on_automatic_axes(function: Callable[..., Any], out_specs: Any) -> Any:
    """Lets XLA shard `function` on explicit mesh axes too. Its results get `out_specs` there."""
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    if not explicit:
        return lambda *arrays: function(*_check_uncut(arrays))

    def explicit_part(spec: jax.P) -> jax.P:
        parts = map(axis_names, spec)
        return jax.P(*(tuple(x for x in names if x in explicit) or None for names in parts))

    out_sharding = jax.tree.map(explicit_part, out_specs)
    return jax.sharding.auto_axes(function, axes=explicit, out_sharding=out_sharding)


def _check_uncut(arrays: Any) -> Any:
    """Only under its mesh can an array be used that is cut along explicit axes."""
    for sharding in (jax.typeof(x).sharding for x in jax.tree.leaves(arrays)):
        if any(sharding.spec):
            raise ValueError(
                f"the model or its input is cut over the mesh {dict(sharding.mesh.shape)}, which "
                "is not the current one. Make the call inside `with jax.set_mesh(mesh):`"
            )
    return arrays


def rows_like(x: Array) -> jax.P:
    """The spec of a result whose rows are cut as those of `x` are on explicit mesh axes."""
    return jax.P(jax.typeof(x).sharding.spec[0])
