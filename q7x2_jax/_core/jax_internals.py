"""The private interfaces of JAX that this package uses."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec


def apply_primitive(primitive: Any, *operands: Any, **params: Any) -> Any:
    from jax._src import dispatch

    return dispatch.apply_primitive(primitive, *operands, **params)


def backends_are_initialized() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def is_exported(context: Any) -> bool:
    """Whether the program is being lowered by `jax.export`."""
    return context.module_context.lowering_parameters.for_export


def is_donated(context: Any, operand: Any) -> bool:
    """Whether the program being lowered has a donated argument of the operand's size.

    A lowering rule cannot see where its operands come from, so this is a guess. It only guides
    speed: where it is wrong, XLA makes a copy.
    """

    def kind(value: Any) -> tuple[int, Any]:
        return math.prod(value.type.shape), value.type.element_type

    table = context.module_context.symbol_table
    if "main" not in table or "arg_attrs" not in (main := table["main"]).attributes:
        return False
    return any(
        ("tf.aliasing_output" in marks or "jax.buffer_donor" in marks) and kind(x) == kind(operand)
        for x, marks in zip(main.arguments, main.attributes["arg_attrs"], strict=True)
    )


@contextlib.contextmanager
def no_varying_axes(context: Any) -> Iterator[Any]:
    """A lowering context in which `shard_map` does not track what varies, as kernels need."""
    from jax._src import config

    plain = jax.sharding.ManualAxisType()
    with config._check_vma(False):
        yield context.replace(avals_in=[x.update(manual_axis_type=plain) for x in context.avals_in])


def lowering_mesh(context: Any, of_operands: AbstractMesh) -> AbstractMesh:
    """The mesh that XLA will partition an equation over; empty if it is not to call back."""
    from jax._src.sharding_impls import SPMDAxisContext

    axes = context.module_context.axis_context
    if not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return AbstractMesh((), ())
    if isinstance(axes, SPMDAxisContext):
        return axes.mesh.abstract_mesh.update_axis_types(
            dict.fromkeys(axes.manual_axes, AxisType.Manual)
        )
    if getattr(axes, "num_devices", 1) == 1:
        return AbstractMesh((), ())
    return of_operands if axes.abstract_mesh is None else axes.abstract_mesh


def lower_partitioned(
    context: Any,
    operands: Sequence[Any],
    function: Callable[..., Any],
    partition: Callable[..., Any],
    rule: Any,
) -> Any:
    """Lowers `function` as a `custom_partitioning`, whose callback gets shardings for `spec_on`.

    JAX wants devices for that, but only to wrap XLA's shardings in. Stand-ins serve as well, and
    then a program can still be lowered for a mesh that has no devices.
    """
    from jax._src.sharding_impls import ShardingContext

    partitioned = custom_partitioning(lambda *arrays: list(function(*arrays)))
    partitioned.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    stand_ins = ShardingContext(2, (jax.local_devices()[0],) * 2)
    module = context.module_context.replace(axis_context=stand_ins)
    return mlir.lower_fun(lambda *arrays: partitioned(*arrays))(
        context.replace(module_context=module), *operands
    )


def spec_on(mesh: AbstractMesh, sharding: Any) -> PartitionSpec:
    """Converts XLA's sharding to a spec on the mesh. A split of a mesh axis counts as unsharded."""
    from jax._src.sharding_impls import parse_flatten_op_sharding

    try:
        return parse_flatten_op_sharding(sharding._hlo_sharding, mesh)[0]
    except (AssertionError, KeyError, NotImplementedError, ValueError):
        return PartitionSpec()
