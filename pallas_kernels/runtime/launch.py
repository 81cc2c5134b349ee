"""The one way in which kernels are launched.

A launch is a JAX primitive that keeps apart what a kernel is compiled for (`Kernel`, dtypes and
trailing dimensions) and what may change between calls (leading dimensions, sizes and the number of
programs). On CUDA it is lowered for Triton or for Mosaic GPU, and elsewhere Pallas interprets it.
The torch bridge finds it in a jaxpr and runs one compiled kernel for every length.

So a kernel must never read the leading dimension of a ref. It is given the sizes that it needs.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import DTypeLike

from pallas_kernels.runtime import compat, interpreter
from pallas_kernels.runtime.lowering.kernel import triton_module
from pallas_kernels.runtime.lowering.xla import xla_call

Ref = Any
"""A kernel's view of an array in device memory."""

Index = Any
"""An integer in a kernel: a Python int or a traced int32 scalar."""


@dataclass(frozen=True)
class Output:
    """Stands among a launch's arguments for an array that the kernel writes."""

    shape: tuple[int, ...]
    dtype: DTypeLike

    @classmethod
    def like(cls, array: jax.Array) -> "Output":
        return cls(array.shape, array.dtype)


@dataclass(frozen=True, eq=False)
class InPlace:
    """Stands for an output that starts as `array`, and takes its memory if that is spare."""

    array: Any


class LeafKind(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    IN_PLACE = enum.auto()
    SIZE = enum.auto()


@dataclass(frozen=True)
class Kernel:
    """A kernel function with its static arguments and compiler settings."""

    function: Callable[..., None]
    arguments: Any  # The tree structure of the arguments.
    leaves: tuple[Any, ...]  # For each leaf its `LeafKind`, or the leaf itself if it is static.
    warps: int
    stages: int
    mosaic: bool
    same_bits: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__.lstrip("_")

    @property
    def in_place(self) -> int:
        """How many of a launch's last operands are also its last results."""
        return self.leaves.count(LeafKind.IN_PLACE)

    def run(self, inputs: Sequence[Ref], outputs: Sequence[Ref], sizes: Sequence[Index]) -> None:
        supply = {
            LeafKind.INPUT: iter(inputs),
            LeafKind.OUTPUT: iter(outputs),
            LeafKind.IN_PLACE: iter(outputs[len(outputs) - self.in_place :]),
            LeafKind.SIZE: iter(sizes),
        }
        leaves = (next(supply[x]) if isinstance(x, LeafKind) else x for x in self.leaves)
        self.function(*self.arguments.unflatten(leaves))


def launch(
    function: Callable[..., None],
    *arguments: Any,
    programs: int,
    warps: int = 4,
    stages: int = 1,
    mosaic: bool = False,
    same_bits: bool = False,
) -> Any:
    """Runs `function(*arguments)` in `programs` programs.

    Args:
        function: The kernel, a module-level function.
        arguments: Pytrees. The kernel gets a ref for each array, `Output` and `InPlace`, and an
            `Index` for each int. Any other leaf, such as a bool or a frozen dataclass, is compiled
            in.
        programs: The size of the one-dimensional grid.
        warps: Warps in a program.
        stages: Depth of the software pipeline in the kernel's loops, if Triton builds it.
        mosaic: Whether Mosaic GPU lowers the kernel, not Triton. It then runs once in each
            warpgroup, on Hopper only, and places its own barriers.
        same_bits: Whether a Triton kernel must give the same bits in JAX and in torch, which
            compile it with different versions of Triton. No product is then fused with a sum, and
            sums along an axis are taken in float64, where their order does not show.

    Returns:
        The arguments, with each `Output` and `InPlace` replaced by the array that was written.
    """
    tree: Any
    leaves, tree = jax.tree.flatten(arguments)
    roles = tuple(map(_role, leaves))

    def having(wanted: LeafKind) -> tuple[Any, ...]:
        return tuple(leaf for leaf, role in zip(leaves, roles, strict=True) if role is wanted)

    updated = [x.array for x in having(LeafKind.IN_PLACE)]
    fresh = having(LeafKind.OUTPUT)
    results = launch_p.bind(
        *having(LeafKind.INPUT),
        *updated,
        kernel=Kernel(function, tree, roles, warps, stages, mosaic, same_bits),
        outputs=(*fresh, *map(Output.like, updated)),
        sizes=having(LeafKind.SIZE),
        programs=programs,
    )
    supply = {Output: iter(results), InPlace: iter(results[len(fresh) :])}
    return tree.unflatten(next(supply[type(x)]) if type(x) in supply else x for x in leaves)


def _role(leaf: object) -> object:
    if isinstance(leaf, Output):
        return LeafKind.OUTPUT
    if isinstance(leaf, InPlace):
        return LeafKind.IN_PLACE
    if isinstance(leaf, jax.Array):
        return LeafKind.INPUT
    return LeafKind.SIZE if type(leaf) is int else leaf


_Body = Callable[[Sequence[Ref], Sequence[Ref]], None]
_Specs = Sequence[jax.ShapeDtypeStruct]


def _aliases(kernel: Kernel, inputs: Sequence[Any], outputs: _Specs) -> dict[int, int]:
    return {len(inputs) - back: len(outputs) - back for back in range(1, kernel.in_place + 1)}


def _interpreted_call(
    kernel: Kernel, body: _Body, inputs: Sequence[jax.Array], outputs: _Specs, programs: int
) -> Sequence[jax.Array]:
    def on_refs(*refs: Ref) -> None:
        with interpreter.as_target():
            body(refs[: len(inputs)], refs[len(inputs) :])

    return pl.pallas_call(
        on_refs,
        out_shape=outputs,
        grid=(programs,),
        input_output_aliases=_aliases(kernel, inputs, outputs),
        name=kernel.name,
        interpret=True,
    )(*inputs)


def _triton_call(
    kernel: Kernel, body: _Body, inputs: Sequence[jax.Array], outputs: _Specs, programs: int
) -> Sequence[jax.Array]:
    text = triton_module(
        kernel.name,
        lambda reads, writes, _: body(reads, writes),
        inputs,
        outputs,
        same_bits=kernel.same_bits,
    )
    return xla_call(
        kernel.name,
        text,
        inputs,
        outputs,
        programs=programs,
        warps=kernel.warps,
        stages=kernel.stages,
        aliases=_aliases(kernel, inputs, outputs),
    )


def mosaic_call(
    kernel: Kernel, body: _Body, inputs: Sequence[jax.Array], outputs: _Specs, programs: int
) -> Sequence[jax.Array]:
    """Calls `body(input_refs, output_refs)` on Hopper, with the kernel's name and settings."""
    read, fresh = len(inputs) - kernel.in_place, len(outputs) - kernel.in_place

    def on_refs(*refs: Ref) -> None:
        body(refs[:read], refs[len(inputs) :] + refs[read : len(inputs)])

    from pallas_kernels.runtime import mosaic

    call = mosaic.mosaic_call(
        on_refs, outputs[:fresh], name=kernel.name, programs=programs, warpgroups=kernel.warps // 4
    )
    if not kernel.in_place:
        return call(*inputs)

    def update(refs: Sequence[Ref]) -> None:
        for ref, result in zip(refs, call(*inputs[:read], *refs[fresh:]), strict=False):
            ref[...] = result

    blanks = [jax.lax.empty(x.shape, x.dtype) for x in outputs[:fresh]]
    return pl.run_state(update)([*blanks, *inputs[read:]])


def _abstract_eval(*_: Any, outputs: tuple[Output, ...], **__: Any) -> list[Any]:
    return [jax.core.ShapedArray(out.shape, out.dtype) for out in outputs]


def _lower(
    context: Any,
    *operands: Any,
    kernel: Kernel,
    outputs: tuple[Output, ...],
    sizes: tuple[int, ...],
    programs: int,
    interpret: bool,
) -> Any:
    how = mosaic_call if kernel.mosaic else _interpreted_call if interpret else _triton_call
    specs = [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outputs]

    def call(*inputs: jax.Array) -> Sequence[jax.Array]:
        return how(kernel, partial(kernel.run, sizes=sizes), inputs, specs, programs)

    with compat.kernel_lowering():
        return mlir.lower_fun(call)(context, *operands)


launch_p = Primitive("q7x2_launch")
launch_p.multiple_results = True
launch_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(launch_p, partial(_lower, interpret=True))
mlir.register_lowering(launch_p, partial(_lower, interpret=False), platform="cuda")
