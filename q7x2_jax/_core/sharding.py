"""Runs a pass on each device's part of its operands, whatever kind of axes the mesh has.

Manual axes are cut already. Explicit ones are in the operands' types, and get a `shard_map`. The
cuts along automatic ones are known only when XLA compiles, which calls back for the local program.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from q7x2_jax._core import jax_internals as internals
from q7x2_jax._core.layout import Cuts, Dims, Layout, mesh_axes, partition_spec

Compute = Callable[..., Sequence[Array]]


def vary_alike(*trees: Any) -> tuple[Any, ...]:
    """Inside `shard_map`, lets each array vary over all the axes that any of them does.

    Before a `custom_vjp`, this has JAX sum the gradient of an array that the devices share.
    """
    axes = _varying(map(jax.typeof, jax.tree.leaves(trees)))

    def cast(x: Any) -> Any:
        missing = tuple(sorted(axes - _varying([jax.typeof(x)]), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, trees)


def sharded_like(x: Any, model: Any) -> Any:
    """x with the explicit sharding of `model`, as a gradient must have."""
    if x is None:
        return None
    own, wanted = jax.typeof(x).sharding, jax.typeof(model).sharding
    if mesh_axes(own.spec) == mesh_axes(wanted.spec):
        return x
    return jax.reshard(
        x, NamedSharding(own.mesh if wanted.mesh.empty else wanted.mesh, wanted.spec)
    )


def result_types(layout: Layout, operands: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    """The results' abstract values, with the explicit cuts and varying axes of the operands."""
    mesh = _mesh_of(operands)
    cuts = layout.cuts((x.sharding.spec for x in operands), mesh.shape)
    return [
        jax.core.ShapedArray(
            spec.shape,
            spec.dtype,
            sharding=NamedSharding(mesh, partition_spec(dims, cuts)),
            manual_axis_type=jax.sharding.ManualAxisType(varying=_varying(operands)),
        )
        for spec, dims in zip(specs, layout.results, strict=True)
    ]


def check_explicit_cuts(op_name: str, layout: Layout, operands: Sequence[Any]) -> None:
    """Raises if the first operand's type has a cut that only a gather could serve."""
    first, mesh = operands[0], _mesh_of(operands)
    cuts = layout.cuts([first.sharding.spec], mesh.shape)
    pairs = zip(layout.operands[0], mesh_axes(first.sharding.spec), strict=True)
    for index, (name, axes) in enumerate(pairs):
        if name in cuts or all(mesh.shape[axis] == 1 for axis in axes):
            continue
        reason = (
            "each device needs all of it"
            if name is None
            else f"the devices cannot share {layout.sizes[name]} heads evenly"
        )
        raise ValueError(
            f"{op_name} cannot take {first.str_short(short_dtypes=True)}, whose dimension {index} "
            f"is sharded over {', '.join(map(repr, axes))}: {reason}. Gather it with jax.reshard, "
            "or use q7x2_jax.parallel to cut a sequence along time."
        )


def lower(
    context: Any, operands: Sequence[Any], layout: Layout, compute: Compute, bind: Compute
) -> Any:
    """Lowers a pass, which `compute` opens up on one device and `bind` leaves as one equation."""
    mesh = _mesh_of(context.avals_in)
    with internals.no_varying_axes(context) as context:
        if mesh.explicit_axes:
            local = bind if mesh.auto_axes else compute
            return mlir.lower_fun(partial(_map_explicit, layout, mesh, local))(context, *operands)
        mesh = internals.lowering_mesh(context, mesh)
        if _automatic_part(mesh).size <= 1 or 0 in layout.sizes.values():
            return mlir.lower_fun(compute)(context, *operands)
        jax.eval_shape(compute, *context.avals_in)  # Errors are plainer here than from within XLA.
        partition = partial(_partition, layout, mesh, compute)
        return internals.lower_partitioned(context, operands, bind, partition, _rule(layout))


def _varying(avals: Any) -> frozenset[Any]:
    return frozenset().union(*(x.manual_axis_type.varying for x in avals))


def _mesh_of(avals: Sequence[Any]) -> Any:
    meshes = [x.sharding.mesh for x in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _on_parts(layout: Layout, cuts: Cuts, compute: Compute, *parts: Array) -> list[Array]:
    def summed(x: Array, dims: Dims) -> Array:
        axes = tuple(axis for name in cuts if name not in dims for axis in cuts[name])
        return lax.psum(x, axes) if axes else x

    return list(map(summed, compute(*parts), layout.results))


def _map_explicit(layout: Layout, mesh: Any, local: Compute, *operands: Array) -> list[Array]:
    cuts = layout.cuts((jax.typeof(x).sharding.spec for x in operands), mesh.shape)
    specs = tuple(partition_spec(dims, cuts) for dims in layout.operands)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            partial(_on_parts, layout, cuts, local),
            in_specs=specs,
            out_specs=[partition_spec(dims, cuts) for dims in layout.results],
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(*map(jax.reshard, operands, specs))


def _automatic_part(mesh: Any) -> AbstractMesh:
    names = tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)
    return AbstractMesh(tuple(mesh.shape[name] for name in names), names)


def _partition(
    layout: Layout, mesh: Any, compute: Compute, _: Any, operands: Any, results: Any
) -> tuple[Any, ...]:
    """XLA reshards to what this returns, so no kernel ever sees a part of a dimension it needs."""
    automatic = _automatic_part(mesh)
    specs = (internals.spec_on(automatic, x.sharding) for x in (*operands, *results))
    cuts = layout.cuts(specs, mesh.shape)
    manual = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))

    def local(*parts: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(manual):
            return _on_parts(layout, cuts, compute, *parts)

    def shardings(arrays: Sequence[Dims]) -> list[NamedSharding]:
        return [NamedSharding(automatic, partition_spec(dims, cuts)) for dims in arrays]

    return manual, local, shardings(layout.results), tuple(shardings(layout.operands))


def _rule(layout: Layout) -> SdyShardingRule:
    """Tells XLA which dimensions go together, so that their cuts spread through the op."""
    factors = {name: f"cut{i}" for i, name in enumerate(layout.sizes)}
    groups: dict[str, Any] = {}

    def factor(name: str | None, size: int, own: str) -> Any:
        if name is None or layout.sizes[name] == 1:
            return own
        if size == layout.sizes[name]:
            return factors[name]
        groups[own] = size // layout.sizes[name]
        return CompoundFactor(factors[name], own)

    arrays = zip(layout.operands + layout.results, layout.shapes, strict=True)
    mappings = tuple(
        ArrayMapping(*(factor(name, shape[j], f"whole{i}_{j}") for j, name in enumerate(dims)))
        for i, (dims, shape) in enumerate(arrays)
    )
    count = len(layout.operands)
    return SdyShardingRule(mappings[:count], mappings[count:], **groups)
