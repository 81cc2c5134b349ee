"""A kernel's function as a module of Triton IR."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_kernels.runtime.lowering.control import write_jaxpr
from pallas_kernels.runtime.lowering.memory import (
    ALIGNMENT,
    Pointer,
    size_argument,
    size_p,
    stored_element,
)
from pallas_kernels.runtime.lowering.writer import Writer, parameters

Body = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], None]
"""Takes the refs of the inputs, those of the outputs, and the sizes."""


def triton_module(
    name: str,
    body: Body,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    sizes: int = 0,
    same_bits: bool = False,
) -> str:
    """A function of `sizes` int32 scalars, the inputs' pointers and the outputs' pointers.

    Of `inputs` and `outputs`, only the shapes and dtypes count.
    """
    writer = Writer(same_bits)
    pointers = [
        Pointer(writer.fresh((), f"!tt.ptr<{stored_element(x)}>"), x) for x in (*inputs, *outputs)
    ]
    declared = [parameters([size_argument(index)]) for index in range(sizes)]
    declared += [
        f"{parameters([x.start])} {{tt.divisibility = {ALIGNMENT} : i32}}" for x in pointers
    ]
    with writer.region("module "), writer.region(f"tt.func public @{name}({', '.join(declared)}) "):
        write_jaxpr(writer, _trace(body, inputs, outputs, sizes), pointers)
        writer.write("tt.return")
    return "\n".join(writer.lines)


def _trace(body: Body, inputs: Sequence[Any], outputs: Sequence[Any], sizes: int) -> Any:
    def on_refs(*refs: Any) -> None:
        scalars = [size_p.bind(index=index) for index in range(sizes)]
        body(refs[: len(inputs)], refs[len(inputs) :], scalars)

    def specs(arrays: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]

    call = pl.pallas_call(on_refs, out_shape=specs(outputs), grid=(1,))
    # Under the caller's mesh, JAX would put shardings among the equations.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        (equation,) = jax.make_jaxpr(call)(*specs(inputs)).eqns
    return equation.params["jaxpr"]
