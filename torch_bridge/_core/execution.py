"""Runs a job on real tensors: checks them, and takes the direct path or the general one."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from q7x2_jax._core.declaration import Role
from torch_bridge._core.definition import Job
from torch_bridge._core.dtypes import spec
from torch_bridge._core.runtime import start_jax
from torch_bridge._core.torch_internals import is_observed
from torch_bridge._direct.plan import chooses_xla, make_plan
from torch_bridge._direct.pools import run_on_pools
from torch_bridge._exchange import check_storage
from torch_bridge._general import run as _general

_PLAIN = (Tensor, torch.nn.Parameter)


class Route(NamedTuple):
    """How a job runs on tensors of certain shapes, dtypes and device."""

    run: Callable[[Sequence[Tensor | None]], list[Tensor]]
    tree: Any  # The forward results' structure.


def is_real(tensors: Sequence[Tensor | None]) -> bool:
    """Whether the tensors hold data, and no mode or tracer needs to see the private ops."""
    plain = [x is None or (type(x) in _PLAIN and not x.is_meta) for x in tensors]
    return all(plain) and not is_observed()


def route(job: Job, tensors: Sequence[Tensor | None], trains: bool = False) -> Route:
    """Raises on bad input. For CUDA tensors it does its work once, and is then a lookup."""
    return _route(
        job, tuple([x if x is None else (x.shape, x.dtype, x.device) for x in tensors]), trains
    )


@lru_cache(maxsize=4096)
def _route(job: Job, kinds: tuple[Any, ...], trains: bool) -> Route:
    start_jax()
    device = job.definition.signature.common_place("device", [x and x[2] for x in kinds])
    tensors = [x if x is None else torch.empty(x[0], dtype=x[1], device="meta") for x in kinds]
    _, tree = job.definition.results([spec(x) for x in tensors[: len(job.names)]], job.options)
    plan = make_plan(job, tensors, device, trains) if _may_launch(job, device) else None
    if plan is not None and job.definition.updated_pools(tensors):
        return Route(partial(run_on_pools, plan, lambda own: route(job, own).run(own)), tree)
    return Route(plan or partial(_run_generally, job), tree)


def falls_back(job: Job, tensors: Sequence[Tensor | None], device: torch.device) -> bool:
    """Whether a traced call of an op with kernels will take the general path on a GPU."""
    return _may_launch(job, device) and chooses_xla(job, tensors, device)


def _may_launch(job: Job, device: torch.device) -> bool:
    return job.definition.has_kernels and device.type == "cuda" and not torch.version.hip


def _run_generally(job: Job, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    inputs = tensors[: len(job.names)]
    for name, tensor in zip(job.names, inputs, strict=True):
        if tensor is not None:
            check_storage(name, tensor)
    arrays = list(map(_readable, job.definition.roles, inputs)) if job.wanted is None else []
    if any(isinstance(x, np.ndarray) for x in arrays):
        job.definition.results(arrays, job.options)
    return _general.run(job, tensors)


def _readable(role: Role, tensor: Tensor | None) -> Any:
    """Returns an index's or a mask's values if it is on the CPU, and otherwise its spec."""
    if tensor is None or not tensor.is_cpu:
        return spec(tensor)
    if role is Role.MASK and tensor.is_floating_point():
        return tensor.detach().float().numpy()
    return spec(tensor) if tensor.is_floating_point() or tensor.is_complex() else tensor.numpy()
