"""Runs an op on DTensors: each rank takes its own shards, and nothing else moves if they fit.

A built-in op's declared axes say which dimensions go together. Any other sharding is
gathered first, and so is every argument of a user's op, whose maths is unknown.
"""

import math
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from q7x2_jax._core.checks import Spec
from torch_bridge._core.definition import Definition, static
from torch_bridge._core.dtypes import spec

Roles = list[str | None]
"""For each dimension what it counts, such as `"heads"`, or None if a rank needs all of it."""

_ROLES = {"B": "batch", "sequences": "batch", "Hk": "heads", "Hv": "heads", "C": "heads"}
_INDEPENDENT_ROWS = ("rows", "tokens", "shape")


def any_dtensor(tensors: Sequence[Tensor]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import.
    return module is not None and any(isinstance(x, module.DTensor) for x in tensors)


def call_on_shards(
    definition: Definition, call: Callable[..., Any], tensors: list[Any], options: Sequence[Any]
) -> Any:
    """`call`'s results as DTensors. A plain tensor counts as the same on every rank."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    meshes = [x.device_mesh if isinstance(x, DTensor) else None for x in tensors]
    mesh = definition.signature.common_place("device mesh", meshes)
    whole = [Replicate()] * mesh.ndim
    spread: list[Any] = [
        x if x is None or isinstance(x, DTensor) else DTensor.from_local(x, mesh, whole)
        for x in tensors
    ]
    inputs, outputs = roles(definition, [spec(x) for x in tensors], options)
    pools = definition.updated_pools(tensors)

    chosen: Roles = []  # What each of the mesh's dimensions cuts.
    for axis in range(mesh.ndim):
        wishes = [
            inputs[i][x.placements[axis].dim]
            for i, x in enumerate(spread)
            if x is not None and (i in pools or not pools) and type(x.placements[axis]) is Shard
        ]
        even = (x for x in wishes if x and _divides(x, [*chosen, x], mesh.shape, tensors, inputs))
        chosen.append(next(even, None))

    def placements(own: Roles, lacking: Any = Replicate) -> tuple[Any, ...]:
        return tuple(
            Replicate() if role is None else Shard(own.index(role)) if role in own else lacking()
            for role in chosen
        )

    for pool in pools:
        if spread[pool].placements != placements(inputs[pool]):
            name = definition.signature.tensor_names[pool]
            raise ValueError(
                f"{name} is a pool, which is updated in place, so it must be replicated or "
                f"sharded evenly over its heads or channels, got {spread[pool].placements}"
            )

    def shard(index: int, x: Any) -> Tensor:
        wanted = placements(inputs[index])
        moved = x if x.placements == wanted else x.redistribute(mesh, wanted)
        # What the ranks share gets a part of its gradient from each.
        return moved.to_local(grad_placements=placements(inputs[index], Partial))

    local = [x if x is None else shard(i, x) for i, x in enumerate(spread)]
    found = definition.signature.call(call, local, options)
    is_single = isinstance(found, Tensor)
    results = [
        x if x is None else DTensor.from_local(x, mesh, placements(outputs[i] if outputs else []))
        for i, x in enumerate([found] if is_single else found)
    ]
    results[len(results) - len(pools) :] = [tensors[i] for i in pools]
    return results[0] if is_single else type(found)(results)


def roles(
    definition: Definition, arrays: Sequence[Spec | None], options: Sequence[Any]
) -> tuple[list[Roles], list[Roles]]:
    """The roles of the tensors' and the results' dimensions, if every result has them."""
    if (declaration := definition.declaration) is None:
        return [[None] * len(x.shape) if x else [] for x in arrays], []
    described = definition.signature.call(definition.describe, arrays, static(options))
    made = [described] if isinstance(described, Spec) else described
    call = SimpleNamespace(**dict(zip(definition.signature.option_names, options, strict=True)))
    changed = {
        declaration.operands[name].axes: x.split()
        for name, x in declaration.state_axes(call).items()
    }
    outputs = list(map(_read, [changed.get(x, x) for x in declaration.result_axes], made))
    kept = set.intersection(*(set(x) for x in outputs if x))
    if definition.updated_pools(arrays):
        kept.discard("batch")  # Any row may write to any slot.
    axes = [changed.get(x.axes, x.axes) for x in declaration.operands.values()]
    inputs = [[x if x in kept else None for x in own] for own in map(_read, axes, arrays)]
    return inputs, outputs


def _read(axes: Sequence[str], array: Spec | None) -> Roles:
    if array is None:
        return []
    found: Roles = []
    for axis in axes:
        count, name = len(array.shape) - len(axes) + 1 if axis[0] == "*" else 1, axis.lstrip("*#")
        if name not in _INDEPENDENT_ROWS:
            found += [_ROLES.get(name)] * count
            continue
        for back in range(count, 0, -1):
            is_broadcast = "#" in axis and array.shape[len(found)] == 1
            found.append(None if is_broadcast else f"rows {back}")
    return (found + [None] * len(array.shape))[: len(array.shape)]


def _divides(
    role: str, chosen: Roles, mesh_shape: Sequence[int], tensors: list[Any], inputs: list[Roles]
) -> bool:
    parts = math.prod(size for x, size in zip(chosen, mesh_shape, strict=False) if x == role)
    pairs = zip(tensors, inputs, strict=True)
    return all(x.shape[own.index(role)] % parts == 0 for x, own in pairs if role in own)
