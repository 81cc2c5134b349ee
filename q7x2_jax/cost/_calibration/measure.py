"""Compiles the cases side by side, and then times them one at a time."""

import os
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

import jax
import numpy as np

from q7x2_jax._timing import durations_us, kernels_us
from q7x2_jax.cost._calibration.cases import Case
from q7x2_jax.cost._calibration.inputs import Inputs

_REPEATS = 5
_MOST_THREADS = 16
# Matmuls go to cuBLAS, as in torch. XLA would otherwise spend minutes on tuning its own.
_UNTUNED = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


def measure(
    cases: Sequence[Case], progress: Callable[[str], None], seconds: float | None = None
) -> dict[str, Any]:
    """Each case's median time and kernels, or why it failed.

    A case that has not been compiled after `seconds` counts as failed.
    """
    deadline = None if seconds is None else time.monotonic() + seconds
    _check_timer()
    inputs = Inputs()
    failed: dict[str, str] = {}
    programs = _compile_all(cases, inputs, failed, progress, deadline)
    measured, kernels = {}, {}
    for number, name in enumerate(list(programs), 1):
        progress(f"Timing {number} of {len(cases)}: {name}")
        compiled, shapes, arrays = programs.pop(name)
        try:
            calls = kernels_us(compiled, [arrays or inputs.make(shapes)], _REPEATS)
        except Exception as error:
            failed[name] = _reason(error)
            continue
        totals = [sum(us for _, us in call) for call in calls]
        if (middle := statistics.median_low(totals)) > 0:
            measured[name] = round(middle, 3)
            kernels[name] = [[x[:80], round(us, 3)] for x, us in calls[totals.index(middle)]]
        else:
            failed[name] = "no kernel was seen"
    device = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    return device | {"measured_us": measured, "failed": failed, "kernels": kernels}


def _check_timer() -> None:
    x = jax.device_put(np.ones(1024, np.float32))
    try:
        (us,) = durations_us(jax.jit(lambda x: -x).lower(x).compile(), [x], 1)
    except Exception as error:
        raise ValueError(f"kernels cannot be timed on this machine: {_reason(error)}") from error
    if us <= 0:
        raise ValueError("kernels cannot be timed on this machine: CUPTI reports none")


def _compile_all(
    cases: Sequence[Case],
    inputs: Inputs,
    failed: dict[str, str],
    progress: Callable[[str], None],
    deadline: float | None,
) -> dict[str, Any]:
    def time_left() -> float | None:
        return None if deadline is None else max(deadline - time.monotonic(), 0)

    jobs: dict[Future[Any], str] = {}
    programs: dict[str, Any] = {}
    too_late = threading.Event()
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        for number, case in enumerate(cases, 1):
            if time_left() == 0:
                break
            progress(f"Lowering {number} of {len(cases)}: {case.name}")
            try:
                lowered, shapes = lower(case)
            except Exception as error:
                failed[case.name] = _reason(error)
                continue
            jobs[pool.submit(_compile, lowered, shapes, inputs, too_late)] = case.name
        for number, job in enumerate(as_completed(jobs, time_left()), 1):
            progress(f"Compiled {number} of {len(cases)}: {jobs[job]}")
            if problem := job.exception():
                failed[jobs[job]] = _reason(problem)
            else:
                programs[jobs[job]] = job.result()
    except TimeoutError:
        pass
    finally:
        too_late.set()
        pool.shutdown(wait=False, cancel_futures=True)
    for case in cases:
        if case.name not in programs:
            failed.setdefault(case.name, "it was not compiled in the time allowed")
    return programs


def lower(case: Case, platforms: tuple[str, ...] | None = None) -> tuple[Any, dict[str, Any]]:
    fn, shapes = case.build()
    traced = jax.jit(lambda arrays: fn(**arrays)).trace(shapes)
    return traced.lower(lowering_platforms=platforms), shapes


def _compile(lowered: Any, shapes: Any, inputs: Inputs, too_late: threading.Event) -> Any:
    """The program, its arguments' shapes, and the arguments if there is room to keep them."""
    try:
        compiled = lowered.compile(_UNTUNED)
    except jax.errors.JaxRuntimeError:  # A JAX may lack those options, or need to tune a kernel.
        compiled = lowered.compile()
    memory = jax.devices()[0].memory_stats() or {}
    if too_late.is_set() or memory.get("bytes_in_use", 0) > memory.get("bytes_limit", 0) / 2:
        return compiled, shapes, None
    try:  # Some kernels are compiled only by their first call.
        arrays = inputs.make(shapes)
        jax.block_until_ready(compiled(arrays))
    except jax.errors.JaxRuntimeError:  # It may fit once it has the card to itself.
        arrays = None
    return compiled, shapes, arrays


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
