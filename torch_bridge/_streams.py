"""Runs eager ops on the CUDA streams that their markers name."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from q7x2_jax._core.cost.program import Mark
from torch_bridge import _markers
from torch_bridge._core.torch_internals import in_backward
from torch_bridge._watching import Watcher, is_allocation, is_view, storage, tensors_in, written


@contextlib.contextmanager
def streams() -> Iterator[None]:
    """Inside it, the op that reads a result of `_internal_wait_and_bind` runs on a CUDA stream.

    Stream 0 is torch's current stream. An op waits for its tokens, for the ops that made its
    inputs, and for the readers of what it overwrites. So results are those of a single stream, and
    can be used as usual after the block. A bare Triton kernel runs after all that came before it,
    and before all that follows. On a CPU it changes nothing.

    Example:
        >>> import torch, torch_bridge
        >>> markers, x = torch.ops.q7x2, torch.ones(2)
        >>> with torch_bridge.streams():
        ...     side = markers._internal_wait_and_bind(x, 1, []) * 2
        ...     done = markers._internal_record(side, 1)
        ...     markers._internal_wait_and_bind(x + 1, 0, [done]) + side
        tensor([4., 4.])
    """
    router = _Router()
    try:
        with router, _ForeignKernels(router):
            yield
    finally:
        router.join()


@cache
def _side_stream(device: torch.device, number: int) -> Any:
    """Returns a side stream. It is cached, since torch's allocator keeps memory for each stream."""
    return torch.cuda.Stream(device)


class _Moment(NamedTuple):
    """A point in a stream's queue. Without an event, it means the queue's current end."""

    stream: Any
    event: Any = None

    def precede(self, stream: Any) -> None:
        if stream != self.stream:
            stream.wait_event(self.event or self.stream.record_event())


@dataclass
class _Memory:
    """The last write to a storage, and each stream's last read since then."""

    write: _Moment
    reads: dict[Any, _Moment] = field(default_factory=dict)


@dataclass
class _Binding:
    number: int
    tokens: list[_Moment]
    order: int
    is_spent: bool = False


class _Router(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.sides: set[Any] = set()
        self.starts: dict[torch.device, _Moment] = {}
        self.memories = WeakIdKeyDictionary()  # By storage.
        self.bindings = WeakIdKeyDictionary()  # By tensor.
        self.tokens = WeakIdKeyDictionary()
        self.bound = 0
        self.caught_up: set[Any] | None = None  # The side streams that ran since the last `join`.

    def join(self) -> None:
        """Orders all streams around a kernel that the current stream is about to get unseen."""
        for side in self.sides:
            torch.cuda.current_stream(side.device).wait_stream(side)
        self.caught_up = set()

    def watch(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op is _markers.mark:
            return self.mark(*args)
        if op is _markers.token:
            token = op(*args)
            if _on_gpu(args[0]):
                self.tokens[token] = self.memory(args[0]).write
            return token
        if is_view(op):
            results = op(*args, **kwargs)
            if isinstance(args[0], Tensor) and args[0] in self.bindings:
                self.bindings.update((x, self.bindings[args[0]]) for x in tensors_in(results))
            return results
        inputs = [x for x in tensors_in((args, kwargs)) if _on_gpu(x)]
        if inputs and not is_allocation(op):
            return self.launch(op, args, kwargs, inputs)
        results = op(*args, **kwargs)
        for x in filter(_on_gpu, tensors_in(results)):
            stream = torch.cuda.current_stream(x.device)
            if is_allocation(op):  # A C++ extension's kernel may be about to fill it.
                self.join()
            moment = _Moment(stream, None if is_allocation(op) else stream.record_event())
            self.memories[storage(x)] = _Memory(moment)
        return results

    def mark(self, x: Tensor, marker: str, number: int, deps: Sequence[Tensor]) -> None:
        if marker == Mark.BIND and _on_gpu(x):
            self.bound += 1
            binding = _Binding(
                number, [self.tokens[t] for t in deps if t in self.tokens], self.bound
            )
            self.bindings[x] = [*self.bindings.get(x, ()), binding]

    def memory(self, x: Tensor) -> _Memory:
        """Returns a storage's accesses. Unwritten storage was ready when the block began."""
        if x.device not in self.starts:
            stream = torch.cuda.current_stream(x.device)
            self.starts[x.device] = _Moment(stream, stream.record_event())
        return self.memories.setdefault(storage(x), _Memory(self.starts[x.device]))

    def launch(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: list[Tensor]
    ) -> Any:
        device = inputs[0].device
        stream = home = torch.cuda.current_stream(device)
        bindings = [b for x in inputs for b in self.bindings.get(x, ()) if not b.is_spent]
        number = max(bindings, key=lambda b: b.order).number if bindings else 0
        # torch joins devices through their current streams, so such an op stays on those.
        if number and all(x.device == device for x in inputs) and not in_backward():
            stream = _side_stream(device, number)
            self.sides.add(stream)
            if self.caught_up is not None and stream not in self.caught_up:
                stream.wait_stream(home)
                self.caught_up.add(stream)

        def stream_of(x: Tensor) -> Any:
            return stream if x.device == device else torch.cuda.current_stream(x.device)

        changed = [x for x in written(op, args, kwargs) if _on_gpu(x)]
        for binding in bindings:
            binding.is_spent = True
            for moment in binding.tokens:
                moment.precede(stream)
        for x in inputs:
            self.memory(x).write.precede(stream_of(x))
        for x in changed:
            for moment in self.memory(x).reads.values():
                moment.precede(stream_of(x))

        with contextlib.nullcontext() if stream == home else torch.cuda.stream(stream):
            results = op(*args, **kwargs)

        outputs = [x for x in tensors_in(results) if _on_gpu(x)]
        used = set(map(stream_of, inputs + outputs))
        done = {each: _Moment(each, each.record_event()) for each in used}
        for x in inputs:
            self.memory(x).reads[stream_of(x)] = done[stream_of(x)]
        for x in changed + outputs:
            self.memories[storage(x)] = _Memory(done[stream_of(x)])
        if stream != home:
            _hold(inputs, stream)
            _hold(outputs, home)  # Also for the ops after the block, which nothing watches.
        return results


class _ForeignKernels(TorchFunctionMode):
    """A kernel that bypasses the dispatcher still has to ask for its tensors' addresses.

    This mode is off during a backward pass, so all of that pass counts as one such kernel.
    """

    CALLS = (
        Tensor.data_ptr,
        Tensor.__dlpack__,
        vars(Tensor)["__cuda_array_interface__"].__get__,
        Tensor.backward,
        torch.autograd.backward,
        torch.autograd.grad,
    )

    def __init__(self, router: _Router) -> None:
        super().__init__()
        self.router = router

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in self.CALLS:
            self.router.join()
        return func(*args, **kwargs or {})


def _hold(tensors: Sequence[Tensor], stream: Any) -> None:
    """Keeps the allocator from reusing the tensors' memory while `stream` may still need it."""
    for x in tensors:
        x.record_stream(stream)


def _on_gpu(x: Tensor) -> bool:
    return x.is_cuda
