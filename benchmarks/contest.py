"""A case's contenders, and how each is checked and then measured."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import jax
import torch
from torch import Tensor

from benchmarks import clock
from torch_bridge import to_jax, to_torch

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Contender:
    """A function of a case's tensors by name, in JAX or in torch, that returns one array or more.

    Its own `parameters` get gradients too. A JAX function takes them as positional arguments.
    """

    name: str
    function: Callable[..., Any]
    in_jax: bool = False
    parameters: tuple[Any, ...] = ()
    has_backward: bool = True


@dataclass(frozen=True)
class Contest:
    """One case. The first result's cotangent is random, and `standard` says what is right."""

    inputs: Tensors
    contenders: list[Contender]
    standard: Contender
    backward: bool = True
    bound: float = 2e-2  # On the relative error of a result or gradient, in root mean squares.
    has_floor: bool = True
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # Holds while the case runs.


@dataclass
class Figure:
    case: str
    contender: str
    passes: str
    error: float
    first_call_s: float
    us: float | None = None  # None if the results are wrong.
    peak_mib: float | None = None
    least_bytes: int | None = None  # Each input read and each result written once in a pass.
    kernels: dict[str, float] = field(default_factory=dict)


Checked = tuple[Figure, Callable[[], Any]]


def check(case: str, contest: Contest, wanted: Callable[[str], bool]) -> Iterator[Checked]:
    """Compiles and checks the contenders. Their figures still lack the times."""
    cotangent = None
    for passes in ("forward", "both")[: 1 + contest.backward]:
        right = _as_tensors(clock.finish(_prepare(contest.standard, contest.inputs, cotangent)[0]))
        moved = [*contest.inputs.values(), *right]
        if cotangent is not None:  # The backward pass reads the inputs again.
            moved += [*contest.inputs.values(), cotangent]
        size = sum(x.nbytes for x in moved) if contest.has_floor else None
        for contender in contest.contenders:
            if not wanted(contender.name) or not (cotangent is None or contender.has_backward):
                continue
            start = time.perf_counter()
            try:
                call, peak = _prepare(contender, contest.inputs, cotangent)
                results = _as_tensors(clock.finish(call))
            except Exception as failure:
                if contender.name.startswith("q7x2"):
                    raise
                print(f"{contender.name} cannot run {case}: {failure!r:.300}", file=sys.stderr)
                continue
            seconds = time.perf_counter() - start
            error = max(relative_error(x, y) for x, y in zip(results, right, strict=True))
            del results
            figure = Figure(case, contender.name, passes, error, seconds, least_bytes=size)
            if error <= contest.bound:
                peak = peak if contender.in_jax else clock.torch_peak_bytes(call)
                figure.peak_mib = None if peak is None else peak / 2**20
            yield figure, call
        cotangent = torch.randn_like(right[0])


def measure(contest: Contest, checked: Sequence[Checked]) -> list[Figure]:
    """Times those that were right."""
    right = [(figure, call) for figure, call in checked if figure.error <= contest.bound]
    times = clock.microseconds([call for _, call in right])
    for (figure, _), time_and_parts in zip(right, times, strict=True):
        figure.us, figure.kernels = time_and_parts
    return [figure for figure, _ in checked]


def _prepare(
    contender: Contender, inputs: Tensors, cotangent: Tensor | None
) -> tuple[Callable[[], Any], int | None]:
    """A call that gives what is checked and other gradients, and its peak bytes under XLA."""
    floats = sorted(name for name, x in inputs.items() if x.is_floating_point())
    if not contender.in_jax:
        tensors = {name: x.detach().requires_grad_(name in floats) for name, x in inputs.items()}
        leaves = [*(tensors[name] for name in floats), *contender.parameters]

        def call() -> tuple[Any, Any]:
            with torch.set_grad_enabled(cotangent is not None):
                results = jax.tree.leaves(contender.function(**tensors))
            if cotangent is None:
                return results, None
            gradients = torch.autograd.grad(results[0], leaves, cotangent)
            return [results[0], *gradients[: len(floats)]], gradients[len(floats) :]

        return call, None

    def function(arrays: dict[str, Any], cotangent: Any, parameters: Any) -> tuple[Any, Any]:
        def results(chosen: dict[str, Any], parameters: Any) -> list[jax.Array]:
            return jax.tree.leaves(contender.function(*parameters, **arrays | chosen))

        if cotangent is None:
            return results({}, parameters), None
        chosen = {name: arrays[name] for name in floats}
        out, pull_back = jax.vjp(lambda *xs: results(*xs)[0], chosen, parameters)
        gradients, of_parameters = pull_back(cotangent)
        return [out, *jax.tree.leaves(gradients)], of_parameters

    arguments = *jax.tree.map(to_jax, (dict(inputs), cotangent)), contender.parameters
    compiled = jax.jit(function).lower(*arguments).compile()
    memory: Any = compiled.memory_analysis()
    return lambda: compiled(*arguments), memory.temp_size_in_bytes + memory.output_size_in_bytes


def _as_tensors(results: tuple[Any, Any]) -> list[Tensor]:
    return [x.detach() if isinstance(x, Tensor) else to_torch(x) for x in results[0]]


def relative_error(got: Tensor, right: Tensor) -> float:
    error = (got.float() - right.float()).norm() / right.float().norm()
    return float(error.nan_to_num(torch.inf))
