"""Hands tensors to JAX and arrays to torch, through DLPack.

On CUDA, DLPack orders the hand-over but not the release: each framework reuses memory as soon as
the host drops it, trusting that all work on it is on a stream of its own. So memory that was lent
is held back here until the borrower's queued work is past it.
"""

import collections
import threading
import weakref
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from pallas_kernels.runtime.standalone import ALIGNMENT
from q7x2_jax._core.extras import command
from torch_bridge._core.dtensor import any_dtensor
from torch_bridge._core.dtypes import narrow
from torch_bridge._core.runtime import start_jax


def to_jax(tensor: Tensor) -> jax.Array:
    """A JAX array with the tensor's values, on the same device.

    It shares the tensor's memory if that is contiguous and aligned, so do not write to the tensor
    while the array is in use. No gradient flows through it; see `jax_op` for that.

    Raises:
        TypeError: The tensor is float64 and JAX is in 32-bit mode, or it is not a dense tensor on
            a CPU or an NVIDIA GPU.
        ValueError: An int64 does not fit JAX's 32-bit mode. To see that, the host waits for a GPU.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"to_jax takes a torch tensor, got {type(tensor).__name__}")
    if any_dtensor([tensor]):
        raise TypeError("to_jax takes a plain tensor, got a DTensor: pass its to_local()")
    check_storage("the tensor", tensor)
    tensor = dense(narrow("the tensor", tensor.detach(), wait=True))
    array = lend(tensor)
    if tensor.is_cuda:
        stream = torch.cuda.current_stream(tensor.device)
        fence = _fence(array.device)
        weakref.finalize(array, _take_back, tensor, stream, fence).atexit = False
    return array


def to_torch(array: jax.Array) -> Tensor:
    """A tensor that shares the array's memory.

    Writing to the tensor changes the array, which JAX takes to be constant: clone it first. On
    CUDA, use it on the stream that is current now or when it is dropped.

    Raises:
        TypeError: The array is traced, or is not whole on one CPU or NVIDIA GPU.
    """
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        raise TypeError(f"to_torch takes a concrete JAX array, got {type(array).__name__}")
    if len(array.devices()) != 1:
        raise TypeError(f"to_torch takes an array on one device, got {len(array.devices())}")
    tensor = torch.from_dlpack(array)
    if tensor.is_cuda:
        release_finished()
        first = torch.cuda.current_stream(tensor.device)
        # A second import keeps the buffer when the array is deleted or the tensor is dropped.
        keeper = torch.from_dlpack(array)
        weakref.finalize(tensor.untyped_storage(), _give_back, keeper, first).atexit = False
    return tensor


def check_storage(name: str, tensor: Tensor) -> None:
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor on a CPU or an NVIDIA GPU, got a {tensor.layout} one "
            f"on {tensor.device}"
        )
    if tensor.is_cuda and torch.version.hip:  # torch calls AMD's GPUs "cuda" too.
        raise TypeError(f"{name} must be on a CPU or an NVIDIA GPU, got a tensor on an AMD GPU")


def dense(tensor: Tensor) -> Tensor:
    """The tensor as kernels can read it; a copy only if it has to be."""
    if (
        tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_conj())
        # JAX would take pinned memory for a GPU's. On a CPU it realigns by itself.
        and (tensor.data_ptr() % ALIGNMENT == 0 if tensor.is_cuda else not tensor.is_pinned())
    ):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def lend(tensor: Tensor) -> jax.Array:
    """A dense tensor as an array. The caller keeps the memory until JAX is through with it."""
    start_jax()
    # An axis of length 1 may have any stride, which JAX would take for another layout.
    tensor = tensor.detach().view(-1).view(tensor.shape)
    with jax.ensure_compile_time_eval():
        if not tensor.is_cuda:
            return jax.dlpack.from_dlpack(tensor)
        gpus = [x.local_hardware_id for x in jax.local_devices() if x.platform == "gpu"]
        if not gpus:
            raise RuntimeError(
                f"JAX sees no GPU, so it cannot take a CUDA tensor. Run: {command('jax_plugins')}"
            )
        if tensor.device.index not in gpus:
            raise RuntimeError(
                f"JAX sees the GPUs {gpus}, so it cannot take a tensor on {tensor.device}. Name "
                "all that this process uses before the first op, as in "
                'jax.config.update("jax_cuda_visible_devices", "0,1")'
            )
        with torch.cuda.device(tensor.device):
            return jax.dlpack.from_dlpack(tensor)


def hold_until_done(borrowed: Any, streams: Iterable[torch.cuda.Stream]) -> None:
    """Keeps `borrowed` alive until the streams have run what is queued on them now."""
    for stream in streams:
        _held.append((stream.record_event(), borrowed))


def release_finished() -> None:
    if torch.cuda.is_current_stream_capturing():
        return
    with _releasing:
        for _ in range(len(_held)):
            entry = _held.popleft()
            if not entry[0].query():
                _held.append(entry)


# Finalizers append from any thread and at any time, so appending takes no lock.
_held: collections.deque[tuple[torch.cuda.Event, Any]] = collections.deque()
_releasing = threading.Lock()


def _give_back(keeper: Tensor, first: torch.cuda.Stream) -> None:
    streams = {first}
    if not torch.cuda.is_current_stream_capturing():
        streams.add(torch.cuda.current_stream(keeper.device))
    hold_until_done(keeper, streams)


@cache
def _fence(device: Any) -> Any:
    """Queues a trivial computation behind all that JAX has queued on the device."""
    with jax.ensure_compile_time_eval():
        zero = jax.device_put(np.int32(0), device)
        return partial(jax.jit(lambda x: x + 1).lower(zero).compile(), zero)


def _take_back(tensor: Tensor, stream: torch.cuda.Stream, fence: Any) -> None:
    # JAX 0.11 holds the tensor until its work is done, but DLPack does not promise that.
    # Importing the fence's result makes the stream wait for it, and the allocator for the stream.
    with torch.cuda.stream(stream):
        torch.from_dlpack(fence())
    tensor.record_stream(stream)
