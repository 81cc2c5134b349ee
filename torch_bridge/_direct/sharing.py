"""Lets a backward pass take over the results of the launches that it shares with the forward pass.

Both passes start from the inputs, so some begin with the same kernels. Under `jax.jit`, XLA runs
those once. Here the forward plan hands their results to the backward plan.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from q7x2_jax._core.cost.work import nbytes
from torch_bridge._direct.plan import UNSERVED, Plan, program_of
from torch_bridge._direct.steps import BufferView, PlanStep, StepList, buffers_of


def share(forward: StepList, backward: StepList) -> tuple[StepList, StepList] | None:
    """The two programs with their common steps run once, or None if there is nothing to gain.

    The first gets the kept arrays as its last results, and the second as its last arguments.
    """
    first = len(backward.arguments)
    twins, rest = {x.buffer: x for x in forward.arguments if x is not None}, []
    for step in backward.steps:
        twin = next((x for x in forward.steps if _is_same(step, x, twins)), None)
        if twin is None:
            rest.append(step)
        else:
            twins.update((x.buffer, y) for x, y in zip(step.outputs, twin.outputs, strict=True))
    read = buffers_of([x for step in rest for x in step.inputs] + backward.results)
    kept = {buffer: twins[buffer] for buffer in sorted(read & twins.keys()) if buffer >= first}
    values = list(kept.values())
    # The caller may overwrite a result, and would not expect autograd to hold more than the inputs.
    if (
        not kept
        or buffers_of(values) & buffers_of(forward.results)
        or nbytes(*values) > nbytes(*forward.arguments)
    ):
        return None

    places = {buffer: first + index for index, buffer in enumerate(kept)}

    def move(values: Sequence[Any]) -> list[Any]:
        return [
            x._replace(buffer=places.get(x.buffer, x.buffer + len(kept)))
            if isinstance(x, BufferView) and x.buffer >= first
            else x
            for x in values
        ]

    return forward._replace(results=forward.results + values), StepList(
        backward.arguments + [x._replace(buffer=places[buffer]) for buffer, x in kept.items()],
        [step._replace(inputs=move(step.inputs), outputs=move(step.outputs)) for step in rest],
        move(backward.results),
        backward.buffers + len(kept),
    )


def _is_same(step: PlanStep, other: PlanStep, twins: dict[int, BufferView]) -> bool:
    if step.primitive is not other.primitive or step.params != other.params:
        return False
    return all(
        isinstance(x, BufferView)
        and isinstance(y, BufferView)
        and x.buffer in twins
        and x._replace(buffer=twins[x.buffer].buffer) == y
        for x, y in zip(step.inputs, other.inputs, strict=True)
    )


class Pair:
    """The plans of two programs from `share`."""

    def __init__(self, plan: Plan, forward: StepList, backward: StepList) -> None:
        self.results = len(plan.program.results)
        self.forward, self._backward = Plan(plan.job, forward, plan.device, plan.card), backward

    @cached_property
    def backward(self) -> Plan | None:
        """Compiled when it is first needed. If that fails, the plain backward pass says why."""
        job, device, card = self.forward.job, self.forward.device, self.forward.card
        try:
            return Plan(job, self._backward, device, card)
        except UNSERVED:
            return None


@lru_cache(maxsize=4096)
def pair_for(plan: Plan, wanted: tuple[bool, ...]) -> Pair | None:
    """For the call that `plan` runs, and a backward pass to the inputs that are `wanted`."""
    forward = plan.program
    specs = tuple(x and x.spec for x in (*forward.arguments, *forward.results))
    backward = program_of(plan.job._replace(wanted=wanted), specs, plan.card)
    shared = share(forward, backward)
    return shared and Pair(plan, *shared)
