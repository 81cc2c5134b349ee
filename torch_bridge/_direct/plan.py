"""Replays a job's steps in torch, for one set of shapes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import torch
from torch import Tensor

from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Kernel, LeafKind, launch_p
from pallas_kernels.runtime.standalone import Operand, mosaic_module, triton_ir
from q7x2_jax._core.dispatch import warn_once
from torch_bridge._core.definition import Job
from torch_bridge._core.dtypes import jax_dtype, torch_dtype
from torch_bridge._core.notice import noticing_slow_compilation
from torch_bridge._core.runtime import start_jax
from torch_bridge._core.torch_internals import raw_stream
from torch_bridge._direct.binary import Binary
from torch_bridge._direct.driver import Context, Function, Launcher, is_old
from torch_bridge._direct.mosaic_compiler import compile_module, plugin_path
from torch_bridge._direct.steps import BufferView, PlanStep, StepList, buffers_of, flatten
from torch_bridge._direct.triton_compiler import compile_ir
from torch_bridge._exchange import dense

Action = Callable[[list[Any], int], None]
"""Runs a step on the buffers, and on the stream with the given handle."""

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
}


def make_plan(job: Job, tensors: Sequence[Tensor | None], device: torch.device) -> "Plan | None":
    """The plan for tensors like these, or None if they have to take the general path."""
    start_jax()
    properties = torch.cuda.get_device_properties(device)
    capability, multiprocessors = (
        10 * properties.major + properties.minor,
        properties.multi_processor_count,
    )
    return _make_plan(job, tensors, device, Card(capability, multiprocessors, bool(plugin_path())))


def _make_plan(
    job: Job, tensors: Sequence[Tensor | None], device: torch.device, card: Card
) -> "Plan | None":
    program = program_of(job, tuple(x if x is None else _spec(x) for x in tensors), card)
    kernels = [step.params["kernel"] for step in program.steps if step.primitive is launch_p]
    if not kernels:
        return None  # The op chose "xla", and has said why unless it was asked to.
    try:
        return Plan(job, program, device, card)
    except UNSERVED as error:
        if any(x.mosaic for x in kernels) and "mosaic" not in job.options:
            warn_once(
                f"{job.definition.name} cannot launch its Mosaic kernels, and takes the slower "
                f"Triton ones: {error}"
            )
            return _make_plan(job, tensors, device, replace(card, has_mosaic=False))
        warn_once(
            f"{job.definition.name} cannot launch its kernels directly, and goes through XLA, "
            f"which takes more host time and cannot be captured in a CUDA graph: {error}"
        )
        return None


@lru_cache(maxsize=64)  # A backward pass is first looked at during its forward pass.
def program_of(job: Job, specs: tuple[Any, ...], card: Card) -> StepList:
    with jax.enable_x64(False):
        return flatten(job, specs, card)


def _spec(tensor: Tensor) -> jax.ShapeDtypeStruct:
    dtype = torch.int32 if _is_index(tensor) else tensor.dtype
    return jax.ShapeDtypeStruct(tensor.shape, jax_dtype(dtype))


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
    each pool, if they do not lie end to end.
    """

    def __init__(
        self,
        job: Job,
        program: StepList,
        device: torch.device,
        card: Card,
        strides: tuple[int, ...] = (),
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
        self._shapes = {value.buffer: value.shape for value in results}

        # From the end, since a buffer is given up after the last step that reads it.
        self._actions: list[tuple[Action, set[int]]] = []
        needed = buffers_of(program.results)
        # Mosaic compiles on torch's current device.
        with torch.cuda.device(device), noticing_slow_compilation(definition.name), self._context:
            for step in reversed(program.steps):
                dead = buffers_of(step.inputs + step.outputs) - needed
                spare = {buffer for buffer in dead if buffer >= arguments or buffer in pools}
                action = (
                    self._launch(step, spare) if step.primitive is launch_p else self._small(step)
                )
                self._actions.insert(0, (action, dead))
                needed |= dead

    def __call__(self, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        buffers: list[Any] = [
            x if x is None or i in self._pools else _ready(x) for i, x in enumerate(tensors)
        ]
        buffers += self._blanks
        stream = raw_stream(self.device.index)
        with self._context:
            for action, dead in self._actions:
                action(buffers, stream)
                for buffer in dead:
                    buffers[buffer] = None
        return [buffers[buffer] for buffer in self._results]

    def _launch(self, step: PlanStep, spare: set[int]) -> Action:
        kernel, device = step.params["kernel"], self.device
        if not all(isinstance(x, BufferView) for x in step.inputs):
            raise NotImplementedError(f"{kernel.name} takes a constant array")
        operands = (tuple(map(self._operand, values)) for values in (step.inputs, step.outputs))
        function = _function(_binary(kernel, *operands, self.card.capability), device.index)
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

        def action(buffers: list[Any], stream: int) -> None:
            for buffer, shape, dtype in fresh:
                buffers[buffer] = torch.empty(shape, dtype=dtype, device=device)
            for new, old, result_shape in reused:
                own = buffers[old] if old in spare else buffers[old].clone()
                # A result must not be a view, which autograd would not let the user change.
                buffers[new] = own if result_shape is None else own.view(result_shape).detach()
            launcher([buffers[buffer].data_ptr() for buffer in arguments], stream)

        return action

    def _operand(self, view: BufferView) -> Operand:
        """A kernel sees the gap after a slot as a part of its row, and never goes there."""
        stride = self._strides.get(view.buffer)
        return Operand.of(view if stride is None else view._replace(shape=(view.shape[0], stride)))

    def _small(self, step: PlanStep) -> Action:
        name, (result, *_) = step.primitive.name, step.outputs
        if name not in _SMALL_OPS or not isinstance(source := step.inputs[0], BufferView):
            raise NotImplementedError(f"it has the operation {name} outside its kernels")
        shape = self._shapes.get(result.buffer, result.shape)

        def action(buffers: list[Any], stream: int) -> None:
            value = _SMALL_OPS[name](buffers[source.buffer].view(source.shape), **step.params)
            buffers[result.buffer] = value.view(shape)

        return action


def _inherited(steps: Sequence[PlanStep], strides: dict[int, int]) -> dict[int, int]:
    """Hands each buffer's stride on to the results that take its memory."""
    for step in steps:
        count = step.params["kernel"].in_place if step.primitive is launch_p else 0
        for old, new in zip(step.inputs[::-1][:count], step.outputs[::-1], strict=False):
            if old.buffer in strides:
                strides[new.buffer] = strides[old.buffer]
    return strides


@lru_cache(maxsize=512)
def _binary(
    kernel: Kernel, inputs: tuple[Operand, ...], outputs: tuple[Operand, ...], capability: int
) -> Binary:
    if kernel.mosaic:
        if is_old():
            raise NotImplementedError("they need an NVIDIA driver for CUDA 13")
        return compile_module(
            mosaic_module(kernel, inputs, outputs),
            name=kernel.name,
            warps=kernel.warps,
            arguments=kernel.leaves.count(LeafKind.SIZE) + len(inputs) + len(outputs),
        )
    return compile_ir(
        triton_ir(kernel, inputs, outputs),
        name=kernel.name,
        capability=capability,
        warps=kernel.warps,
        stages=kernel.stages,
        old_driver=is_old(),
    )


@lru_cache(maxsize=512)
def _function(binary: Binary, device_index: int) -> Function:
    return Function(binary)
