"""Meshes of simulated devices, and what crosses between them in a compiled program."""

import math
import re
from collections import Counter

import jax
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def make_mesh(kind="Auto", **sizes):
    """`kind` is the axes' type, or a tuple with each one's."""
    kinds = (kind,) * len(sizes) if isinstance(kind, str) else kind
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return Mesh(
        np.reshape(devices, tuple(sizes.values())),
        tuple(sizes),
        axis_types=tuple(AxisType[x] for x in kinds),
    )


def place(mesh, arrays, specs):
    return {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in arrays.items()}


def traffic(compiled):
    """The elements in the results of the program's collectives, by their kind."""
    found = Counter()
    for results, kind in _COLLECTIVE.findall(compiled.as_text()):
        for shape in re.findall(r"\[([\d,]*)\]", results):
            found[kind] += math.prod(int(size) for size in shape.split(",") if size)
    return found


def lower_for_h100s(function, mesh, arrays, specs):
    """The program that a mesh of GPUs would get in place of this one."""
    card = AbstractDevice("NVIDIA H100", None, "gpu")
    mesh = AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=card)
    shapes = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, specs[name]))
        for name, x in arrays.items()
    }
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(function).trace(shapes).lower(lowering_platforms=("cuda",))


def compile_quickly(function, *arguments):
    """For small CPU programs that run once. Beside a GPU, `conftest.py` leaves optimising on."""
    return jax.jit(function).lower(*arguments).compile({"xla_backend_optimization_level": 0})
