"""Loads and launches compiled kernels through NVIDIA's bindings for the CUDA driver."""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from torch_bridge._direct.triton_compiler import Binary

_HIDDEN_ARGUMENTS = 2  # Triton appends pointers to scratch memory, which our kernels do not use.


@cache
def _cuda() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"The CUDA driver failed with {result[0].name}")
    return result[-1]


class Context:
    """Makes torch's context for a device current, which in a new thread none is."""

    def __init__(self, device_index: int) -> None:
        self._driver = _cuda()
        device = _checked(self._driver.cuDeviceGet(device_index))
        self._handle = _checked(self._driver.cuDevicePrimaryCtxRetain(device))

    def __enter__(self) -> None:
        _checked(self._driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        _checked(self._driver.cuCtxPopCurrent())


class Function:
    """A kernel in the current context. It is never unloaded: a CUDA graph may refer to it."""

    def __init__(self, binary: Binary) -> None:
        cuda = _cuda()
        module = _checked(cuda.cuModuleLoadData(binary.cubin))
        self.handle = _checked(cuda.cuModuleGetFunction(module, binary.name.encode()))
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cuda.cuFuncSetAttribute(self.handle, limit, binary.shared_bytes))
        self.threads, self.shared_bytes = binary.threads, binary.shared_bytes


class Launcher:
    """A kernel with its grid and sizes set, which takes pointers and a stream at each launch."""

    def __init__(
        self, function: Function, programs: int, sizes: Sequence[int], pointers: int
    ) -> None:
        count = len(sizes) + pointers + _HIDDEN_ARGUMENTS
        self._values = (ctypes.c_uint64 * count)(*sizes)
        start = ctypes.addressof(self._values)
        self._addresses = (ctypes.c_uint64 * count)(*range(start, start + 8 * count, 8))
        self._pointers = slice(len(sizes), len(sizes) + pointers)
        self._head = function.handle, programs, 1, 1, function.threads, 1, 1, function.shared_bytes
        self._launch, self._lock = _cuda().cuLaunchKernel, threading.Lock()

    def __call__(self, pointers: list[Any], stream: int) -> None:
        with self._lock:
            self._values[self._pointers] = pointers
            _checked(self._launch(*self._head, stream, ctypes.addressof(self._addresses), 0))
