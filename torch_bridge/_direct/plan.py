"""Replays a job's steps in torch, for one set of shapes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import torch
from torch import Tensor

from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import launch_p
from pallas_kernels.runtime.standalone import ALIGNMENT, Operand
from q7x2_jax._core.dispatch import warn_once
from torch_bridge._core.definition import Job
from torch_bridge._core.dtypes import jax_dtype, torch_dtype
from torch_bridge._core.notice import noticing_slow_compilation
from torch_bridge._core.runtime import start_jax
from torch_bridge._core.torch_internals import raw_stream, traced_sizes
from torch_bridge._direct.compilation import Compilation, compilation_of, load_together
from torch_bridge._direct.driver import Context, Launcher
from torch_bridge._direct.mosaic_compiler import Source, plugin_path
from torch_bridge._direct.steps import BufferView, PlanStep, StepList, buffers_of, flatten
from torch_bridge._exchange import dense

Action = Callable[[list[Any], list[int], int], None]
"""Runs a step, given the buffers, their addresses and a stream's handle. It adds what it makes."""

UNSERVED = ImportError, NotImplementedError, RuntimeError
"""What a `Plan` raises if it cannot be made."""

_INT32 = torch.iinfo(torch.int32)
_KERNEL_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.bool}


def _broadcast(
    x: Tensor, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any
) -> Tensor:
    own = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.view([own.get(axis, 1) for axis in range(len(shape))]).expand(shape).contiguous()


# All that may stand between an op's kernels, besides reshapes.
_SMALL_OPS: dict[str, Callable[..., Tensor]] = {
    "broadcast_in_dim": _broadcast,
    "convert_element_type": lambda x, new_dtype, **_: x.to(torch_dtype(new_dtype)),
    "reduce_sum": lambda x, axes, **_: x.sum(axes),
    "transpose": lambda x, permutation: x.permute(permutation).contiguous(),
}


def make_plan(
    job: Job, tensors: Sequence[Tensor | None], device: torch.device, trains: bool = False
) -> "Plan | None":
    """The plan for tensors like these, or None if they have to take the general path.

    With `trains`, the backward pass's kernels compile beside the forward pass's.
    """
    start_jax()
    return _make_plan(job, tensors, device, _card(device), trains)


def chooses_xla(job: Job, tensors: Sequence[Tensor | None], device: torch.device) -> bool:
    """Whether a call that is being traced has no kernels, at the sizes that it is traced with."""
    shapes = [x if x is None else traced_sizes(x) for x in tensors]
    if any(None in shape for shape in shapes if shape):
        return "xla" in job.options
    specs = (x if x is None else _spec(x, shape) for x, shape in zip(tensors, shapes, strict=True))
    return not any(
        x.primitive is launch_p for x in program_of(job, tuple(specs), _card(device)).steps
    )


def _card(device: torch.device) -> Card:
    own = torch.cuda.get_device_properties(device)
    return Card(10 * own.major + own.minor, own.multi_processor_count, bool(plugin_path()))


def _make_plan(
    job: Job, tensors: Sequence[Tensor | None], device: torch.device, card: Card, trains: bool
) -> "Plan | None":
    program = program_of(job, tuple(x if x is None else _spec(x) for x in tensors), card)
    kernels = [step.params["kernel"] for step in program.steps if step.primitive is launch_p]
    if not kernels:
        return None  # The op chose "xla", and has said why unless it was asked to.
    upcoming: Sequence[PlanStep] = ()
    if trains and any(x.mosaic for x in kernels):
        wanted = tuple(x is not None and x.is_floating_point() for x in tensors)
        upcoming = backward_of(job, program, wanted, card).steps
    try:
        return Plan(job, program, device, card, upcoming=upcoming)
    except UNSERVED as error:
        if any(x.mosaic for x in kernels) and "mosaic" not in job.options:
            warn_once(
                f"{job.definition.name} cannot launch its Mosaic kernels, and takes the slower "
                f"Triton ones: {error}"
            )
            return _make_plan(job, tensors, device, replace(card, has_mosaic=False), trains)
        warn_once(
            f"{job.definition.name} cannot launch its kernels directly, and goes through XLA, "
            f"which takes more host time and cannot be captured in a CUDA graph: {error}"
        )
        return None


@lru_cache(maxsize=64)  # A backward pass is first looked at during its forward pass.
def program_of(job: Job, specs: tuple[Any, ...], card: Card) -> StepList:
    with jax.enable_x64(False):
        return flatten(job, specs, card)


def backward_of(job: Job, forward: StepList, wanted: tuple[bool, ...], card: Card) -> StepList:
    specs = tuple(x and x.spec for x in (*forward.arguments, *forward.results))
    return program_of(job._replace(wanted=wanted), specs, card)


def _spec(tensor: Tensor, shape: Any = None) -> jax.ShapeDtypeStruct:
    dtype = torch.int32 if _is_index(tensor) else tensor.dtype
    return jax.ShapeDtypeStruct(shape or tensor.shape, jax_dtype(dtype))


def _is_index(tensor: Tensor) -> bool:
    return not (tensor.dtype.is_floating_point or tensor.dtype is torch.bool)


def _ready(tensor: Tensor) -> Tensor:
    if tensor.dtype not in _KERNEL_DTYPES and _is_index(tensor):
        # Saturated, an index stays out of range; and the host does not wait for the GPU.
        return dense(tensor.long().clamp(_INT32.min, _INT32.max).int())
    return dense(tensor)


class Plan:
    """Takes a job's tensors and returns its results. A pool is updated instead of returned.

    A pool's slots must each be dense. `strides` has the elements from one slot to the next, for
    each pool, if they do not lie end to end. The kernels of `upcoming` steps start to compile.
    """

    def __init__(
        self,
        job: Job,
        program: StepList,
        device: torch.device,
        card: Card,
        strides: tuple[int, ...] = (),
        upcoming: Sequence[PlanStep] = (),
    ) -> None:
        self.job, self.program, self.device, self.card = job, program, device, card
        arguments, definition = len(program.arguments), job.definition
        self._pools = pools = definition.updated_pools(program.arguments)
        self._strides = _inherited(program.steps, dict(zip(pools, strides, strict=False)))
        results = program.results[: len(program.results) - len(pools)]
        self._results = [value.buffer for value in results]
        made = {value.buffer for step in program.steps for value in step.outputs}
        if len(made & set(self._results)) != len(results):
            raise NotImplementedError("a result is an argument, or another result")
        self._context = Context(device.index)
        self._blanks = [None] * (program.buffers - arguments)
        read = buffers_of([value for step in program.steps for value in step.inputs])
        self._read = [buffer for buffer in read if buffer < arguments]
        self._shapes = {value.buffer: value.shape for value in results}

        # From the end, since a buffer is given up after the last step that reads it.
        self._actions: list[tuple[Action, set[int]]] = []
        needed = buffers_of(program.results)
        with noticing_slow_compilation(definition.name):
            load_together(*map(self._compilations, (program.steps, upcoming)))
            for step in reversed(program.steps):
                dead = buffers_of(step.inputs + step.outputs) - needed
                spare = {buffer for buffer in dead if buffer >= arguments or buffer in pools}
                action = (
                    self._launch(step, spare) if step.primitive is launch_p else self._small(step)
                )
                self._actions.insert(0, (action, dead))
                needed |= dead

    def __call__(self, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        buffers: list[Any] = [*tensors, *self._blanks]
        pointers = [0] * len(buffers)
        for buffer in self._read:
            x = buffers[buffer]
            pointers[buffer] = pointer = x.data_ptr()
            # `_ready` would return such a tensor as it is, but takes longer to find that out.
            is_plain = x.dtype in _KERNEL_DTYPES and x.is_contiguous() and not x.is_neg()
            if (pointer % ALIGNMENT or not is_plain) and buffer not in self._pools:
                buffers[buffer] = x = _ready(x)
                pointers[buffer] = x.data_ptr()
        stream = raw_stream(self.device.index)
        with self._context:
            for action, dead in self._actions:
                action(buffers, pointers, stream)
                for buffer in dead:
                    buffers[buffer] = None
        return [buffers[buffer] for buffer in self._results]

    def _launch(self, step: PlanStep, spare: set[int]) -> Action:
        kernel, device = step.params["kernel"], self.device
        function = self._compilation(step).function()
        arguments = [value.buffer for value in step.inputs + step.outputs]
        launcher = Launcher(
            function, step.params["programs"], step.params["sizes"], step.inputs + step.outputs
        )
        split = len(step.outputs) - kernel.in_place
        fresh = [
            (value.buffer, self._shapes.get(value.buffer, value.shape), torch_dtype(value.dtype))
            for value in step.outputs[:split]
        ]
        sources = step.inputs[len(step.inputs) - kernel.in_place :]
        reused = [
            (new.buffer, old.buffer, self._shapes.get(new.buffer))
            for new, old in zip(step.outputs[split:], sources, strict=True)
        ]

        def action(buffers: list[Any], pointers: list[int], stream: int) -> None:
            for buffer, shape, dtype in fresh:
                # torch takes twice as long over a shape that it gets by position.
                buffers[buffer] = own = torch.empty(size=shape, dtype=dtype, device=device)
                pointers[buffer] = own.data_ptr()
            for new, old, result_shape in reused:
                own = buffers[old] if old in spare else buffers[old].clone()
                # A result must not be a view, which autograd would not let the user change.
                buffers[new] = own if result_shape is None else own.view(size=result_shape).detach()
                pointers[new] = own.data_ptr()
            launcher([pointers[buffer] for buffer in arguments], stream)

        return action

    def _compilations(self, steps: Sequence[PlanStep]) -> list[Compilation]:
        return [self._compilation(step) for step in steps if step.primitive is launch_p]

    def _compilation(self, step: PlanStep) -> Compilation:
        kernel = step.params["kernel"]
        if not all(isinstance(x, BufferView) for x in step.inputs):
            raise NotImplementedError(f"{kernel.name} takes a constant array")
        inputs, outputs = (tuple(map(self._operand, x)) for x in (step.inputs, step.outputs))
        return compilation_of(
            Source(kernel, inputs, outputs), self.card.capability, self.device.index
        )

    def _operand(self, view: BufferView) -> Operand:
        """A kernel sees the gap after a slot as a part of its row, and never goes there."""
        stride = self._strides.get(view.buffer)
        return Operand.of(view if stride is None else view._replace(shape=(view.shape[0], stride)))

    def _small(self, step: PlanStep) -> Action:
        name, (result, *_) = step.primitive.name, step.outputs
        if name not in _SMALL_OPS or not isinstance(source := step.inputs[0], BufferView):
            raise NotImplementedError(f"it has the operation {name} outside its kernels")
        shape = self._shapes.get(result.buffer, result.shape)

        def action(buffers: list[Any], pointers: list[int], stream: int) -> None:
            value = _SMALL_OPS[name](buffers[source.buffer].view(size=source.shape), **step.params)
            buffers[result.buffer] = value.view(size=shape)
            pointers[result.buffer] = value.data_ptr()

        return action


def _inherited(steps: Sequence[PlanStep], strides: dict[int, int]) -> dict[int, int]:
    """Hands each buffer's stride on to the results that take its memory."""
    for step in steps:
        count = step.params["kernel"].in_place if step.primitive is launch_p else 0
        for old, new in zip(step.inputs[::-1][:count], step.outputs[::-1], strict=False):
            if old.buffer in strides:
                strides[new.buffer] = strides[old.buffer]
    return strides
