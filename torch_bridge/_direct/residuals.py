"""Hands the residuals of a forward pass to its backward pass, which then skips their launches."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from q7x2_jax._core.cost.work import nbytes
from torch_bridge._direct.plan import UNSERVED, Plan, backward_of
from torch_bridge._direct.steps import BufferView, StepList, buffers_of, needed_steps


def hand_over(forward: StepList, backward: StepList) -> tuple[StepList, StepList] | None:
    """Makes the residuals the forward pass's last results and the backward pass's last arguments.

    It returns None if there are none, or if they are too large to keep.
    """
    first, offered = len(backward.arguments), dict(forward.residuals)
    handed = {x.buffer: offered[name] for name, x in backward.residuals if name in offered}
    steps = [step for step in backward.steps if not buffers_of(step.outputs) & handed.keys()]
    steps = needed_steps(steps, backward.results)
    read = buffers_of([x for step in steps for x in step.inputs])
    kept = {buffer: x for buffer, x in handed.items() if buffer in read}
    # Users would not expect autograd to hold more than the inputs again.
    if not kept or nbytes(*kept.values()) > nbytes(*forward.arguments):
        return None

    places = {buffer: first + index for index, buffer in enumerate(kept)}

    def move(values: Sequence[Any]) -> list[Any]:
        return [
            x._replace(buffer=places.get(x.buffer, x.buffer + len(kept)))
            if isinstance(x, BufferView) and x.buffer >= first
            else x
            for x in values
        ]

    return forward._replace(results=[*forward.results, *kept.values()]), StepList(
        backward.arguments + [x._replace(buffer=places[buffer]) for buffer, x in kept.items()],
        [step._replace(inputs=move(step.inputs), outputs=move(step.outputs)) for step in steps],
        move(backward.results),
        backward.buffers + len(kept),
        [],
    )


class Pair:
    """The plans of two programs from `hand_over`."""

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
    """The pair for `plan`'s call, with a backward pass for the inputs that are `wanted`."""
    programs = hand_over(plan.program, backward_of(plan.job, plan.program, wanted, plan.card))
    return programs and Pair(plan, *programs)
