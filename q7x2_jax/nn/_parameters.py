"""The first values and the sharding of a linear-attention layer's parameters."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from q7x2_jax._blocks.linear_attention import Dims

MeshAxes = str | tuple[str, ...] | None

_SHARDED_AXES = {"embed": "D", "heads": "Hk"}


def initial_value(
    name: str, dims: Dims, key: Array, dtype: DTypeLike, kernel_init: Initializer
) -> Array:
    shape = dims.shape(name)

    def uniform(low: float, high: float) -> Array:
        return jax.random.uniform(key, shape, jnp.float32, low, high)

    if name.endswith("_kernel"):
        # An initialiser reads the fans from a matrix's shape.
        inputs = math.prod(shape[:-1]) if name == "out_kernel" else shape[0]
        matrix = inputs, math.prod(shape) // inputs
        value = kernel_init(key, matrix, dtype).reshape(shape)
    elif name.endswith("_conv"):
        value = uniform(-(dims.W**-0.5), dims.W**-0.5)
    elif name == "a_log":
        value = jnp.log(uniform(1 if dims.has_channel_gates else 0.01, 16))
    elif name == "dt_bias":
        step = jnp.exp(uniform(math.log(1e-3), math.log(0.1)))
        value = jnp.log(jnp.expm1(step))  # The inverse of softplus.
    else:
        value = jnp.ones(shape)
    return value.astype(dtype)


def as_param(axes: str, value: Array, sharding: Mapping[str, MeshAxes] | None) -> nnx.Param:
    if sharding is None:
        return nnx.Param(value)
    on_mesh = {axis: sharding.get(role) for role, axis in _SHARDED_AXES.items()}
    return sharded_param(value, tuple(on_mesh.get(axis) for axis in axes.split()))


def sharded_param(value: Array, spec: tuple[MeshAxes, ...]) -> nnx.Param:
    # Flax has renamed this metadata more than once, and `with_partitioning` knows the name.
    return nnx.Param(nnx.with_partitioning(lambda: value, spec)())


def zeros_beside(
    a_log: Array, batch_axis: MeshAxes, shape: tuple[int, ...], dtype: DTypeLike, *, heads: int
) -> Array:
    """Returns zeros whose rows are sharded over `batch_axis`, and axis `heads` like the layer's."""
    own = jax.typeof(a_log).sharding if isinstance(a_log, jax.core.Tracer) else None
    own = own or getattr(a_log, "sharding", None)
    mesh: Any = jax.sharding.get_abstract_mesh()
    head_axis = None
    if isinstance(own, jax.NamedSharding) and not own.mesh.empty:
        mesh, head_axis = own.mesh, (*own.spec, *[None] * a_log.ndim)[a_log.ndim - 2]
    if batch_axis is None and head_axis is None:
        return jnp.zeros(shape, dtype)
    if mesh.empty:
        raise ValueError(f"batch_axis={batch_axis!r} needs a mesh: call jax.set_mesh first")
    spec = jax.P(batch_axis, *[None] * (heads - 1), head_axis)
    if isinstance(mesh, jax.sharding.Mesh):
        return jax.device_put(jnp.zeros(shape, dtype), jax.NamedSharding(mesh, spec))
    if mesh.explicit_axes:
        return jnp.zeros(shape, dtype, out_sharding=jax.NamedSharding(mesh, spec))
    return jax.lax.with_sharding_constraint(jnp.zeros(shape, dtype), spec)


def axis_names(axes: MeshAxes) -> tuple[str, ...]:
    """A mesh axis, a tuple of them or None, as a tuple."""
    return () if axes is None else axes if isinstance(axes, tuple) else (axes,)


def check_sharding(sharding: Mapping[str, MeshAxes] | None) -> None:
    if sharding is None:
        return
    if not isinstance(sharding, Mapping):
        raise TypeError(f'sharding must map "embed" and "heads" to mesh axes, got {sharding!r}')
    for role, axes in sharding.items():
        if role not in _SHARDED_AXES:
            raise ValueError(f'sharding can have the keys "embed" and "heads", got {role!r}')
        if not all(isinstance(name, str) for name in axis_names(axes)):
            raise TypeError(
                f"sharding[{role!r}] must name a mesh axis or a tuple of them, got {axes!r}"
            )


def float_dtype(name: str, value: DTypeLike) -> np.dtype:
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype.name not in ("float32", "bfloat16", "float16"):
        raise TypeError(f"{name} must be float32, bfloat16 or float16, got {value!r}")
    return dtype
