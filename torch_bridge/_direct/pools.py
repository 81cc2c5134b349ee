"""Chooses how a plan works on pools, by how their slots lie in memory."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor, contiguous_format

from pallas_kernels.runtime.standalone import ALIGNMENT
from torch_bridge._core.slots import on_named_slots
from torch_bridge._direct.plan import Plan

Run = Callable[[Sequence[Any]], list[Tensor]]


def run_on_pools(plan: Plan, plan_anew: Run, tensors: Sequence[Any]) -> list[Tensor]:
    """`plan_anew` runs the same job on tensors of other shapes."""
    definition = plan.job.definition
    pools = [tensors[i] for i in definition.pools]
    if all([x.data_ptr() % ALIGNMENT == 0 and not x.is_neg() for x in pools]):
        if all([x.is_contiguous() for x in pools]):
            return plan(tensors)
        if all([x[0].is_contiguous() and x.stride(0) >= x[0].numel() for x in pools]):
            return _strided(plan, tuple([x.stride(0) for x in pools]))(tensors)

    def on_copies(tensors: list[Any]) -> list[Tensor]:
        copies = [
            x.clone(memory_format=contiguous_format) if i in definition.pools else x
            for i, x in enumerate(tensors)
        ]
        return [*plan_anew(copies), *(copies[i] for i in definition.pools)]

    return on_named_slots(definition, tensors, on_copies)


@lru_cache(maxsize=4096)
def _strided(plan: Plan, strides: tuple[int, ...]) -> Plan:
    return Plan(plan.job, plan.program, plan.device, plan.card, strides)
