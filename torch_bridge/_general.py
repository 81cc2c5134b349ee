"""The general path: XLA runs the function, on tensors that are lent to it through DLPack."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import torch
from torch import Tensor

from torch_bridge._buckets import Kind
from torch_bridge._definition import Job
from torch_bridge._dtypes import narrow
from torch_bridge._exchange import dense, hold_until_done, lend, release_finished

_EXACT_SHAPES = 4
"""A job runs its first few shapes as they are, so that fixed shapes never pay for padding."""

_choosing = threading.Lock()


def run(job: Job, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """The job's results, in fresh memory of torch's. A pool is updated instead of returned."""
    device = next(x for x in tensors if x is not None).device
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{job.definition.name} runs through XLA here, which a CUDA graph cannot capture"
        )
    with torch.no_grad():
        if job.definition.updates_pool(tensors):
            return _run_on_pool(job, list(tensors))
        return _run_padded(job, tensors)


def _run_on_pool(job: Job, tensors: list[Any]) -> list[Tensor]:
    """XLA would copy the whole pool, so it gets a pool of just the slots in use."""
    at, indices_at = job.definition.pool_position, job.definition.indices_position
    pool, indices = tensors[at], tensors[indices_at].long()
    if pool.numel() == 0 or indices.numel() == 0:
        return _run_exact(job, tensors)[:-1]
    real, slots = (indices >= 0) & (indices < len(pool)), indices.clamp(0, len(pool) - 1)
    rows = torch.arange(len(indices), device=pool.device)
    tensors[at], tensors[indices_at] = pool[slots], torch.where(real, rows, -1)
    *results, states = _run_padded(job, tensors)
    # To leave out the padding rows, the host would have to count them. They repeat a real one.
    rows = torch.where(real, rows, real.int().argmax())
    pool[slots[rows]] = states[rows]
    return results


def _run_padded(job: Job, tensors: Sequence[Any]) -> list[Tensor]:
    buckets = job.definition.buckets
    if buckets is None or _runs_exact(job, tensors):
        return _run_exact(job, tensors)
    kinds = [buckets.inputs.get(name, Kind.FIXED) for name in job.names]
    padding = buckets.padding(dict(zip(job.names, tensors, strict=False)))
    padded: list[Any] = list(map(padding.pad, (*kinds, *buckets.results), tensors))
    if job.definition.updates_pool(tensors):  # The slots' rows have moved.
        at = job.definition.indices_position
        rows = torch.arange(len(padded[at]), device=padded[at].device)
        padded[at] = torch.where(padded[at] < 0, -1, rows)
    result_kinds = buckets.results
    if job.wanted is not None:
        result_kinds = [kind for kind, want in zip(kinds, job.wanted, strict=True) if want]
    borrowed = _execute(job, padded)
    return _keep(list(map(padding.crop, result_kinds, borrowed)), borrowed)


def _runs_exact(job: Job, tensors: Sequence[Tensor | None]) -> bool:
    if any(x is not None and x.numel() == 0 for x in tensors):
        return True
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
    arrays = [
        None if x is None else lend(dense(narrow(name, x)))
        for name, x in zip(names, tensors, strict=False)
    ]
    specs = tuple(
        None if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
        for x in arrays
    )
    results = _compiled(job, specs)(*arrays)
    device = next(x for x in tensors if x is not None).device
    if device.type == "cpu":
        return [torch.from_dlpack(x) for x in results]
    with torch.cuda.device(device):
        return [torch.from_dlpack(x) for x in results]


@lru_cache(maxsize=256)
def _compiled(job: Job, specs: tuple[Any, ...]) -> Any:
    def function(*arrays: Any) -> list[Any]:
        return job(*arrays)

    function.__name__ = job.definition.name.replace("::", "_") + "_backward" * bool(job.wanted)
    sharding = next(x for x in specs if x is not None).sharding
    return jax.jit(function, out_shardings=sharding).lower(*specs).compile()


def _keep(results: list[Tensor], borrowed: list[Tensor]) -> list[Tensor]:
    """Copies that torch owns, so that it may resize them, write to them or change streams."""
    copies = [x.clone(memory_format=torch.contiguous_format) for x in results]
    if borrowed and borrowed[0].is_cuda:
        release_finished()
        hold_until_done(borrowed, [torch.cuda.current_stream(borrowed[0].device)])
    return copies
