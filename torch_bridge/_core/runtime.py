"""Starts JAX in a torch process, without taking the memory and GPUs that torch needs."""

import contextlib
import os
import threading
import warnings

import jax
import torch

from q7x2_jax._core.jax_internals import backends_are_initialized

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_MEMORY_SETTINGS = (
    _PREALLOCATE,
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)
_VISIBLE = "jax_cuda_visible_devices"
_starting = threading.Lock()
_forked_from_jax = False


def start_jax() -> None:
    """Starts JAX unless it runs, without the 75% of each GPU that it would take by default.

    In a distributed job it is shown only this rank's GPUs, since it opens every one that it sees.
    """
    if _forked_from_jax:
        raise RuntimeError(
            "q7x2 cannot run in a process that was forked after JAX had started, where it would "
            'hang. Start workers with "spawn", as in DataLoader(multiprocessing_context="spawn").'
        )
    with _starting:
        if backends_are_initialized():
            return
        # Workers that leave JAX alone are safe, and the others get the error above.
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
        with contextlib.ExitStack() as undo:
            _stop_preallocation(undo)
            _hide_other_gpus(undo)
            jax.devices()


def _stop_preallocation(undo: contextlib.ExitStack) -> None:
    if not any(name in os.environ for name in _MEMORY_SETTINGS):
        os.environ[_PREALLOCATE] = "false"
        undo.callback(os.environ.pop, _PREALLOCATE)


def _hide_other_gpus(undo: contextlib.ExitStack) -> None:
    is_open = jax.config.values[_VISIBLE] == "all" and _VISIBLE.upper() not in os.environ
    if is_open and (gpus := _rank_gpus()):
        jax.config.update(_VISIBLE, ",".join(map(str, gpus)))
        undo.callback(jax.config.update, _VISIBLE, "all")


def _rank_gpus() -> list[int]:
    """This rank's GPUs, or none if the process is no rank. Finding them opens no other."""
    is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    local_rank, count = os.environ.get("LOCAL_RANK", ""), torch.cuda.device_count()
    if count < 2 or not (is_rank or local_rank.isdigit()):
        return []
    if torch.cuda.is_initialized():
        in_use = [index for index in range(count) if torch.cuda.memory_reserved(index)]
        return in_use or [torch.cuda.current_device()]
    return [(int(local_rank) if local_rank.isdigit() else torch.distributed.get_rank()) % count]


def _before_fork() -> None:
    global _running_at_fork
    _running_at_fork = backends_are_initialized()


def _after_fork_in_child() -> None:
    global _forked_from_jax, _starting
    _forked_from_jax, _starting = _running_at_fork, threading.Lock()


_running_at_fork = False
os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
