"""Starts JAX as a guest in a torch process."""

import os
import threading
import warnings

import jax

from q7x2_jax._jax_internals import backends_are_initialized

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_MEMORY_SETTINGS = (
    _PREALLOCATE,
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)
_starting = threading.Lock()
_forked_from_jax = False


def start_jax() -> None:
    """Starts JAX unless it runs, without the 75% of each GPU that it would take by default."""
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
        if any(name in os.environ for name in _MEMORY_SETTINGS):
            jax.devices()
            return
        os.environ[_PREALLOCATE] = "false"
        try:
            jax.devices()
        finally:
            del os.environ[_PREALLOCATE]


def _before_fork() -> None:
    global _running_at_fork
    _running_at_fork = backends_are_initialized()


def _after_fork_in_child() -> None:
    global _forked_from_jax, _starting
    _forked_from_jax, _starting = _running_at_fork, threading.Lock()


_running_at_fork = False
os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
