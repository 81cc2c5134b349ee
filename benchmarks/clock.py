"""Measures time and memory."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch.profiler import ProfilerActivity, profile

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
_ROUNDS, _CALLS = 3, 4


def finish(call: Callable[[], Any]) -> Any:
    results = jax.block_until_ready(call())
    if ON_GPU:
        torch.cuda.synchronize()
    return results


def microseconds(call: Callable[[], Any]) -> tuple[float, dict[str, float]]:
    """The median time of a call, and its parts by kernel.

    On a GPU it is the summed duration of the kernels and copies, whichever framework launched
    them. On a CPU it is the time that passes.
    """
    finish(call)
    if not ON_GPU:
        return statistics.median(_elapsed(lambda: finish(call)) for _ in range(3)), {}
    rounds = sorted((_kernels(call) for _ in range(_ROUNDS)), key=Counter.total)
    return rounds[_ROUNDS // 2].total(), dict(rounds[_ROUNDS // 2])


def _kernels(call: Callable[[], Any]) -> Counter[str]:
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recording:
        for _ in range(_CALLS):
            finish(call)
    kernels: Any = Counter()
    for event in recording.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            kernels[event.name] += event.device_time / _CALLS
    return kernels


def _elapsed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def torch_peak_bytes(call: Callable[[], Any]) -> int | None:
    """The most that a call allocates at once: its results count, and its inputs do not."""
    if not ON_GPU:
        return None
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    finish(call)
    return torch.cuda.max_memory_allocated() - held


def copy_bytes_per_microsecond() -> float:
    source = torch.ones(1 << (30 if ON_GPU else 27), dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / microseconds(lambda: target.copy_(source))[0]
