"""Flattens the jaxpr of a job into steps on numbered buffers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import launch_p
from q7x2_jax._core.primitive import Pass

_CALLS = {"jit": "jaxpr", "custom_vjp_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
# These move nothing when they keep the dtype and the number of elements.
_VIEWS = (
    "reshape",
    "squeeze",
    "broadcast_in_dim",
    "convert_element_type",
    "reduce_sum",
    "stop_gradient",
    "optimization_barrier",
)


class BufferView(NamedTuple):
    """A dense array in a buffer. Values that differ only in shape share one."""

    buffer: int
    shape: tuple[int, ...]
    dtype: Any

    @property
    def spec(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


class PlanStep(NamedTuple):
    primitive: Any
    params: dict[str, Any]
    inputs: list[Any]  # A `BufferView`, or a constant.
    outputs: list[BufferView]


class StepList(NamedTuple):
    """Steps in order. The arguments are in the buffers that have their positions as numbers.

    `residuals` holds each array that a pass has marked as one, with its name.
    """

    arguments: list[BufferView | None]
    steps: list[PlanStep]
    results: list[Any]
    buffers: int
    residuals: list[tuple[str, BufferView]]


def flatten(function: Any, specs: Sequence[Any], card: Card) -> StepList:
    """The steps that `function`'s results depend on, with q7x2's ops opened up as on `card`."""
    steps: list[PlanStep] = []
    residuals: list[tuple[str, BufferView]] = []
    launched: dict[tuple[Any, ...], list[BufferView]] = {}
    count = len(specs)

    def inline(closed: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(
            zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *arguments), strict=True)
        )

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

        for equation in jaxpr.eqns:
            values.update(
                zip(equation.outvars, evaluate(equation, read(equation.invars)), strict=True)
            )
        return read(jaxpr.outvars)

    def evaluate(equation: Any, inputs: list[Any]) -> list[Any]:
        nonlocal count
        primitive, params = equation.primitive, equation.params
        if primitive.name in _CALLS:
            return inline(params[_CALLS[primitive.name]], inputs)
        if primitive.name == "name":
            residuals.append((params["name"], inputs[0]))
            return inputs
        if isinstance(primitive, Pass):
            expand = partial(primitive.expand, card=card, **params)
            return inline(jax.make_jaxpr(expand)(*(x.aval for x in equation.invars)), inputs)
        outputs = [
            BufferView(count + i, x.aval.shape, x.aval.dtype)
            for i, x in enumerate(equation.outvars)
        ]
        if primitive.name in _VIEWS and _same_memory(inputs[0], outputs[0], params):
            return [outputs[0]._replace(buffer=inputs[0].buffer)]
        if primitive is launch_p and all(isinstance(x, BufferView) for x in inputs):
            known = launched.setdefault((*params.values(), *inputs), outputs)
            if known is not outputs:  # As XLA does, a kernel runs once for the same arrays.
                return known
        count += len(outputs)
        steps.append(PlanStep(primitive, params, inputs, outputs))
        return outputs

    arguments = [x if x is None else BufferView(i, x.shape, x.dtype) for i, x in enumerate(specs)]
    jaxpr = jax.make_jaxpr(lambda *xs: function(*xs))(*specs)
    results = inline(jaxpr, [x for x in arguments if x is not None])
    return StepList(arguments, needed_steps(steps, results), results, count, residuals)


def _same_memory(source: Any, result: BufferView, params: dict[str, Any]) -> bool:
    return (
        isinstance(source, BufferView)
        and source.dtype == result.dtype
        and math.prod(source.shape) == math.prod(result.shape)
        and (params.get("dimensions") is None or "new_sizes" not in params)
    )


def needed_steps(steps: Sequence[PlanStep], results: Sequence[Any]) -> list[PlanStep]:
    live, needed = buffers_of(results), []
    for step in reversed(steps):
        if live & buffers_of(step.outputs):
            live |= buffers_of(step.inputs)
            needed.append(step)
    return needed[::-1]


def buffers_of(values: Sequence[Any]) -> set[int]:
    return {x.buffer for x in values if isinstance(x, BufferView)}
