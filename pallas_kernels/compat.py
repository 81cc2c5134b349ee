"""Where Pallas differs between the supported versions of JAX."""

import contextlib
import importlib
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

import jax


@cache
def triton() -> Any:
    """Pallas's Triton module, or None where the installed JAX no longer has it."""
    with _no_deprecation_warning():
        try:
            return importlib.import_module("jax.experimental.pallas.triton")
        except ImportError:
            return None


@contextlib.contextmanager
def kernel_lowering() -> Iterator[None]:
    """Shields the tracing and lowering of a kernel from the caller's JAX options."""
    with (
        _no_deprecation_warning(),
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision(None),
    ):
        yield


@contextlib.contextmanager
def _no_deprecation_warning() -> Iterator[None]:
    # From JAX 0.11 the Triton lowering warns at each use, which our users can do nothing about.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Triton backend is deprecated", DeprecationWarning)
        yield
