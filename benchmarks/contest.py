"""A case's contenders, and how each is checked and then measured."""

import time
from collections.abc import Callable, Iterator, Mapping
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
    """A function of a case's tensors by name, in JAX or in torch, that returns one array or more."""

    name: str
    function: Callable[..., Any]
    in_jax: bool = False


@dataclass(frozen=True)
class Contest:
    """One case. The first result's cotangent is random, and `standard` says what is right."""

    inputs: Tensors
    contenders: list[Contender]
    standard: Contender
    backward: bool = True
    bound: float = 2e-2  # On the relative error of a result or gradient, in root mean squares.
    has_floor: bool = True


@dataclass
class Figure:
    case: str
    contender: str
    passes: str
    error: float
    first_call_s: float
    us: float | None = None  # None if the results are wrong.
    host_us: float | None = None
    peak_mib: float | None = None
    floor_us: float | None = None
    kernels: dict[str, float] = field(default_factory=dict)


def run(
    case: str, contest: Contest, wanted: Callable[[str], bool], bandwidth: float
) -> Iterator[Figure]:
    cotangent = None
    for passes in ("forward", "both")[: 1 + contest.backward]:
        right = _as_tensors(clock.finish(_prepare(contest.standard, contest.inputs, cotangent)[0]))
        moved = [*contest.inputs.values(), *right]
        if cotangent is not None:  # The backward pass reads the inputs again.
            moved += [*contest.inputs.values(), cotangent]
        floor = sum(x.nbytes for x in moved) / bandwidth if contest.has_floor else None
        for contender in (x for x in contest.contenders if wanted(x.name)):
            start = time.perf_counter()
            call, peak = _prepare(contender, contest.inputs, cotangent)
            results = _as_tensors(clock.finish(call))
            seconds = time.perf_counter() - start
            error = max(_error(x, y) for x, y in zip(results, right, strict=True))
            figure = Figure(case, contender.name, passes, error, seconds, floor_us=floor)
            del results
            if error <= contest.bound:
                figure.us, figure.kernels = clock.microseconds(call)
                peak = peak if contender.in_jax else clock.torch_peak_bytes(call)
                figure.peak_mib = None if peak is None else peak / 2**20
                if clock.ON_GPU and not contender.in_jax:
                    figure.host_us = clock.host_microseconds(call)
            yield figure
        cotangent = torch.randn_like(right[0])


def _prepare(
    contender: Contender, inputs: Tensors, cotangent: Tensor | None
) -> tuple[Callable[[], Any], int | None]:
    """A call that gives the results and then any gradients, and its peak bytes if XLA knows them."""
    floats = sorted(name for name, x in inputs.items() if x.is_floating_point())
    if not contender.in_jax:
        tensors = {
            k: x.detach().requires_grad_(cotangent is not None and k in floats)
            for k, x in inputs.items()
        }

        def call() -> list[Tensor]:
            results = jax.tree.leaves(contender.function(**tensors))
            if cotangent is None:
                return results
            return [
                results[0],
                *torch.autograd.grad(results[0], [tensors[k] for k in floats], cotangent),
            ]

        return call, None

    def function(arrays: dict[str, jax.Array], cotangent: jax.Array | None) -> list[jax.Array]:
        if cotangent is None:
            return jax.tree.leaves(contender.function(**arrays))
        out, pull_back = jax.vjp(
            lambda chosen: jax.tree.leaves(contender.function(**arrays | chosen))[0],
            {name: arrays[name] for name in floats},
        )
        return [out, *jax.tree.leaves(pull_back(cotangent))]

    arguments = jax.tree.map(to_jax, (dict(inputs), cotangent))
    compiled = jax.jit(function).lower(*arguments).compile()
    memory: Any = compiled.memory_analysis()
    return lambda: compiled(*arguments), memory.temp_size_in_bytes + memory.output_size_in_bytes


def _as_tensors(results: list[Any]) -> list[Tensor]:
    return [x.detach() if isinstance(x, Tensor) else to_torch(x) for x in results]


def _error(got: Tensor, right: Tensor) -> float:
    error = (got.float() - right.float()).norm() / right.float().norm()
    return float(error.nan_to_num(torch.inf))
