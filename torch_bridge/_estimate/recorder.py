"""Records the ops that torch dispatches as a program."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from q7x2_jax._core.cost.profile import Profile
from q7x2_jax._core.cost.program import Mark, Marker, Node, Program, Task, Value
from q7x2_jax._core.cost.regions import is_region_marker
from q7x2_jax._core.cost.work import Work
from torch_bridge import _markers
from torch_bridge._core import torch_internals as internals
from torch_bridge._estimate import aten, own_ops
from torch_bridge._watching import (
    Watcher,
    is_allocation,
    is_view,
    short_name,
    storage,
    tensors_in,
    written,
)


class Recorder(Watcher):
    """A tensor depends on the last write to its storage, and on any marker that it came through."""

    def __init__(self, profile: Profile, fake: Any) -> None:
        super().__init__()
        self.program, self.profile, self.fake = Program(), profile, fake
        self.writes = WeakIdKeyDictionary()  # By storage.
        self.marks = WeakIdKeyDictionary()  # By tensor.
        self.fakes = WeakIdKeyDictionary()  # By real tensor.
        self.gradients: dict[int, tuple[Tensor, Tensor | None]] = {}
        self.tracked: set[int] = set()  # The regions through which a gradient could flow.
        self.differentiated: set[int] = set()

    def watch(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op is _markers.mark:
            return self.mark(*args)
        if internals.in_backward():
            self.differentiated |= self.tracked
        inputs = tensors_in((args, kwargs))
        if any(type(x) is not internals.FakeTensor for x in inputs) and not aten.is_constant(op):
            # A fake mode would run arithmetic on real tensors and numbers for real.
            args, kwargs = internals.map_tensors(self.as_fake, (args, kwargs))
            inputs = list(map(self.as_fake, inputs))
        results = op(*args, **kwargs)
        outputs = tensors_in(results)
        if op is _markers.token:
            self.marks[results] = token = self.program.value(0)
            sources = self.sources(inputs)[:1]
            self.program.nodes.append(Marker(Mark.RECORD, sources, (token,), args[1]))
        elif is_view(op):
            if inputs and inputs[0] in self.marks:
                self.marks.update((x, self.marks[inputs[0]]) for x in outputs)
        elif not is_allocation(op) and (changed := outputs + written(op, args, kwargs)):
            own = own_ops.work_of(op, args, outputs, self.profile)
            name, work = own or aten.work_of(op, args, kwargs, outputs)
            if work is None:
                name = short_name(op)
                self.program.unknown.add(name)
                work = Work("elementwise", 0, aten.touched(*inputs, *changed))
            self.add(name, work, inputs, changed)
        return results

    def as_fake(self, x: Tensor) -> Tensor:
        if isinstance(x, internals.FakeTensor):
            return x
        if x.requires_grad and x.is_leaf and id(x) not in self.gradients:
            self.gradients[id(x)] = x, x.grad
        if x not in self.fakes:
            self.fakes[x] = self.fake.from_tensor(x)
        return self.fakes[x]

    def restore_gradients(self) -> None:
        """Undoes the fake gradients that autograd has given to real parameters."""
        for parameter, gradient in self.gradients.values():
            parameter.grad = gradient

    def sources(self, tensors: Sequence[Tensor]) -> tuple[Value, ...]:
        found = []
        for x in tensors:
            if x in self.marks:
                found.append(self.marks[x])
            found.append(self.writes.setdefault(storage(self.as_fake(x)), self.program.value(0)))
        return tuple(found)

    def add(
        self, name: str, work: Work, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        sources, result = self.sources(inputs), self.program.value(0)
        self.writes.update((storage(self.as_fake(x)), result) for x in outputs)
        task = Task(name, sources, (result,), work, backward=internals.in_backward())
        self.program.nodes.append(task)

    def mark(self, x: Tensor, marker: str, number: int, deps: Sequence[Tensor]) -> None:
        inputs = tuple(self.sources([y])[0] for y in (x, *deps))
        self.marks[x] = result = self.program.alias(inputs[0])
        if marker != Mark.BIND and x.requires_grad:
            self.tracked.add(number)
        # A checkpoint runs its markers again.
        name = Mark.PASS if internals.in_backward() else Mark(marker)
        self.program.nodes.append(Marker(name, inputs, (result,), number))

    @contextlib.contextmanager
    def aside(self) -> Iterator[list[Node]]:
        """Collects nodes in a separate list, without adding them to the program."""
        kept = self.program.nodes, self.writes
        self.program.nodes, self.writes = [], WeakIdKeyDictionary()
        try:
            yield self.program.nodes
        finally:
            self.program.nodes, self.writes = kept

    def finished_program(self) -> Program:
        self.program.nodes = [
            x._replace(differentiated=x.number in self.differentiated) if is_region_marker(x) else x
            for x in self.program.nodes
        ]
        return self.program
