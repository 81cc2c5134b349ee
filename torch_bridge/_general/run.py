"""The general path: XLA runs the function, on tensors that are lent to it through DLPack."""

import threading
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import torch
from torch import Tensor

from q7x2_jax._core.declaration import Declaration, Role
from torch_bridge._core.definition import Job
from torch_bridge._core.dtypes import narrow
from torch_bridge._core.notice import noticing_slow_compilation
from torch_bridge._core.slots import on_named_slots
from torch_bridge._core.torch_internals import assert_on_device
from torch_bridge._exchange import dense, hold_until_done, lend, release_finished
from torch_bridge._general.buckets import padding_for, result_roles, short_length

_EXACT_SHAPES = 4
"""A job runs its first few shapes as they are, so that fixed shapes do not pay for padding."""

_choosing = threading.Lock()


def run(job: Job, tensors: Sequence[Any]) -> list[Tensor]:
    """The job's results, in fresh memory of torch's. A pool is updated instead of returned."""
    device = next(x for x in tensors if x is not None).device
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{job.definition.name} runs through XLA here, which a CUDA graph cannot capture"
        )
    with torch.no_grad():
        pools = job.definition.updated_pools(tensors)
        if not pools:
            return _run_padded(job, tensors)
        if any(tensors[i].numel() == 0 for i in pools):
            return _run_exact(job, tensors)[: -len(pools)]
        # XLA would copy the whole pool.
        return on_named_slots(job.definition, tensors, partial(_run_padded, job))


def _run_padded(job: Job, tensors: Sequence[Any]) -> list[Tensor]:
    declaration, roles = job.definition.declaration, job.definition.roles
    if declaration is None or _runs_exact(job, declaration, tensors):
        return _run_exact(job, tensors)
    padding, made = padding_for(declaration, tensors), result_roles(declaration)
    padded: list[Any] = list(map(padding.pad, (*roles, *made), tensors))
    if job.wanted is not None:
        made = [role for role, want in zip(roles, job.wanted, strict=True) if want]
    borrowed = _execute(job, padded)
    return _keep(list(map(padding.crop, made, borrowed)), borrowed)


def _runs_exact(job: Job, declaration: Declaration, tensors: Sequence[Any]) -> bool:
    if len(job.definition.pools) > 1 or any(x is not None and x.numel() == 0 for x in tensors):
        return True
    if declaration.token_axes == 0:
        return True
    if short_length(declaration, tensors[0]):
        return False
    shapes = tuple(None if x is None else x.shape for x in tensors)
    with _choosing:
        exact = _exact_shapes(job)
        if len(exact) < _EXACT_SHAPES:
            exact.add(shapes)
        return shapes in exact


@lru_cache(maxsize=256)
def _exact_shapes(job: Job) -> set[Any]:
    return set()


def _run_exact(job: Job, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    borrowed = _execute(job, tensors)
    return _keep(borrowed, borrowed)


def _execute(job: Job, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """Results in JAX's memory. The current stream waits for them, which guards the inputs."""
    names = job.names + ["a gradient"] * len(tensors)
    narrowed = [None if x is None else narrow(n, x) for n, x in zip(names, tensors, strict=False)]
    arrays = [None if x is None else lend(dense(x)) for x in narrowed]
    specs = tuple(
        None if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
        for x in arrays
    )
    results = _compiled(job, specs)(*arrays)
    device = next(x for x in tensors if x is not None).device
    if device.type == "cpu":
        return [torch.from_dlpack(x) for x in results]
    with torch.cuda.device(device):
        borrowed = [torch.from_dlpack(x) for x in results]
    if not job.definition.has_kernels:  # To a kernel, a saturated index is out of range.
        for name, given, held in zip(names, tensors, narrowed, strict=False):
            if given is not None and held is not None and held.dtype != given.dtype:
                borrowed = _unless_saturated(
                    job, name, (held.to(given.dtype) == given).all(), borrowed
                )
    return borrowed


def _unless_saturated(job: Job, name: str, fits: Tensor, results: list[Tensor]) -> list[Tensor]:
    """Sets the results to NaN if an integer on a GPU did not fit, since the host must not wait."""
    spoiled = []
    for x in results:
        has_nan = x.is_floating_point() or x.is_complex()
        mark = torch.nan if has_nan else -1 if Role.IDS in job.definition.roles else None
        if mark is None:
            assert_on_device(fits, f"{name} holds a value that does not fit JAX's 32-bit mode")
        spoiled.append(x if mark is None else torch.where(fits, x, mark))
    hold_until_done(results, [torch.cuda.current_stream(fits.device)])
    return spoiled


@lru_cache(maxsize=256)
def _compiled(job: Job, specs: tuple[Any, ...]) -> Any:
    def function(*arrays: Any) -> list[Any]:
        return job(*arrays)

    function.__name__ = job.definition.name.replace("::", "_") + "_backward" * bool(job.wanted)
    sharding = next(x for x in specs if x is not None).sharding
    with noticing_slow_compilation(job.definition.name):
        return jax.jit(function, out_shardings=sharding).lower(*specs).compile()


def _keep(results: list[Tensor], borrowed: list[Tensor]) -> list[Tensor]:
    """Returns copies that torch owns, which it may resize, write to or use on other streams."""
    copies = [x.clone(memory_format=torch.contiguous_format) for x in results]
    if borrowed and borrowed[0].is_cuda:
        release_finished()
        hold_until_done(borrowed, [torch.cuda.current_stream(borrowed[0].device)])
    return copies
