"""Times a compiled JAX program."""

import time
from collections.abc import Sequence
from typing import Any

import jax


def durations_us(compiled: Any, args: Sequence[Any], repeats: int) -> list[float]:
    """The microseconds of each of `repeats` calls, after a call that warms up.

    On a GPU that is the summed duration of the call's kernels, and elsewhere the time that passes.
    The arguments are used again, so none may be donated.
    """
    return [sum(us for _, us in call) for call in kernels_us(compiled, args, repeats)]


def kernels_us(compiled: Any, args: Sequence[Any], repeats: int) -> list[list[tuple[str, float]]]:
    """`durations_us`, with each call as the names and durations of its kernels."""
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, got {repeats}")
    if jax.default_backend() == "gpu":
        from jax.experimental.mosaic.gpu.profiler import Cupti

        # Detaching CUPTI after each call is slow. One call at a time holds one set of results.
        measure = Cupti(finalize=False).measure(compiled, aggregate=False)
        calls = (measure(*args)[1] or [] for _ in range(repeats))
        return [[(name, ms * 1e3) for name, ms in call] for call in calls]
    jax.block_until_ready(compiled(*args))
    return [[("elapsed", _elapsed_us(compiled, args))] for _ in range(repeats)]


def _elapsed_us(compiled: Any, args: Sequence[Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(compiled(*args))
    return (time.perf_counter() - start) * 1e6
