"""Measures time and memory."""

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import torch
from torch.profiler import ProfilerActivity, profile

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
_CALLS = 9
_SLOW_US = 500_000  # A call that takes longer is timed once. Some peers take many seconds.


def finish(call: Callable[[], Any]) -> Any:
    results = jax.block_until_ready(call())
    if ON_GPU:
        torch.cuda.synchronize()
    return results


def microseconds(calls: Sequence[Callable[[], Any]]) -> list[tuple[float, dict[str, float]]]:
    """The median time of each call, and its parts by kernel.

    On a GPU it is the summed duration of the kernels and copies, whichever framework launched
    them. On a CPU it is the time that passes.
    """
    if not ON_GPU:
        rounds = ([_elapsed(partial(finish, call)) for _ in range(3)] for call in calls)
        return [(statistics.median(times), {}) for times in rounds]
    counts = [1 if _elapsed(partial(finish, call)) > _SLOW_US else _CALLS for call in calls]
    repeated = [[call] * count for call, count in zip(calls, counts, strict=True)]
    recorded = iter(_kernels(list(itertools.chain(*repeated))))
    medians = [sorted(itertools.islice(recorded, n), key=Counter.total)[n // 2] for n in counts]
    return [(kernels.total(), dict(kernels)) for kernels in medians]


def _kernels(calls: Sequence[Callable[[], Any]]) -> list[Counter[str]]:
    """Starting the profiler is slow, so it runs once, and an idle kernel ends each call."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recording:
        for call in calls:
            finish(call)
            finish(lambda: torch.cuda._sleep(1))
    events = (x for x in recording.events() if x.device_type == torch.autograd.DeviceType.CUDA)
    found: list[Any] = [Counter()]
    for event in sorted(events, key=lambda event: event.time_range.start):
        if "spin_kernel" in event.name:
            found.append(Counter())
        else:
            found[-1][event.name] += event.device_time
    if len(found) != len(calls) + 1:
        raise RuntimeError(f"The profiler recorded {len(found) - 1} of {len(calls)} calls")
    return found[:-1]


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
    return 2 * source.nbytes / microseconds([lambda: target.copy_(source)])[0][0]
