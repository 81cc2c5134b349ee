"""Loads and launches compiled kernels through NVIDIA's bindings for the CUDA driver."""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from pallas_kernels.runtime.standalone import TensorMap
from pallas_kernels.runtime.standalone.mosaic import TENSOR_MAP_BYTES
from q7x2_jax._core.extras import needs
from torch_bridge._direct.binary import Binary

_HIDDEN_ARGUMENTS = 2  # Triton appends pointers to scratch memory, which our kernels do not use.


@cache
def _cuda() -> Any:
    with needs("cuda", "A direct launch"):
        from cuda.bindings import driver

    return driver


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"The CUDA driver failed with {result[0].name}")
    return result[-1]


def is_old() -> bool:
    """Whether the driver is from before CUDA 13, and so may miscompile Hopper's products."""
    return _checked(_cuda().cuDriverGetVersion()) < 13000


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
        module = _checked(cuda.cuModuleLoadData(binary.image))
        self.handle = _checked(cuda.cuModuleGetFunction(module, binary.name.encode()))
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cuda.cuFuncSetAttribute(self.handle, limit, binary.shared_bytes))
        self.threads, self.shared_bytes = binary.threads, binary.shared_bytes
        self.tensor_maps = binary.tensor_maps


class _TensorMaps:
    """TMA's descriptions of a launch's arrays, in the memory of its last argument."""

    def __init__(self, maps: Sequence[TensorMap], arrays: Sequence[Any]) -> None:
        self._memory = ctypes.create_string_buffer((len(maps) + 1) * TENSOR_MAP_BYTES)
        self.address = -(-ctypes.addressof(self._memory) // TENSOR_MAP_BYTES) * TENSOR_MAP_BYTES
        self._encode = _tensor_map_encoder()
        self._maps = [
            (x.pointer, self.address + i * TENSOR_MAP_BYTES, *_encoding(x, arrays[x.pointer]))
            for i, x in enumerate(maps)
        ]
        self._current = [0] * len(maps)

    def point_at(self, pointers: Sequence[int]) -> None:
        for i, (position, address, head, tail) in enumerate(self._maps):
            pointer = pointers[position]
            if pointer != self._current[i]:
                if status := self._encode(address, *head, pointer, *tail):
                    _checked((_cuda().CUresult(status),))
                self._current[i] = pointer


def _encoding(tensor_map: TensorMap, array: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The arguments of `cuTensorMapEncodeTiled` before and after the array's address."""
    size, rank = array.dtype.itemsize, len(tensor_map.shape)
    shape = [x or array.shape[0] for x in reversed(tensor_map.shape)]
    strides = [size * x for x in reversed(tensor_map.strides[:-1])]
    unsigned, swizzle = size.bit_length() - 1, max(tensor_map.swizzle.bit_length() - 5, 0)
    wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    boxes = narrow(*tensor_map.box[::-1]), narrow(*[1] * rank)
    return (unsigned, rank), (wide(*shape), wide(*strides), *boxes, 0, swizzle, 0, 0)


@cache
def _tensor_map_encoder() -> Any:
    """Calls the driver through ctypes, since the bindings take several times as long."""
    pointer, number = ctypes.c_void_p, ctypes.c_int
    form = ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)
    return form(("cuTensorMapEncodeTiled", ctypes.CDLL("libcuda.so.1")))


class Launcher:
    """A kernel with its grid and sizes set, which takes pointers and a stream at each launch."""

    def __init__(
        self, function: Function, programs: int, sizes: Sequence[int], arrays: Sequence[Any]
    ) -> None:
        pointers = len(arrays)
        count = len(sizes) + pointers + _HIDDEN_ARGUMENTS
        self._values = (ctypes.c_uint64 * count)(*sizes)
        start = ctypes.addressof(self._values)
        self._addresses = (ctypes.c_uint64 * count)(*range(start, start + 8 * count, 8))
        self._pointers = slice(len(sizes), len(sizes) + pointers)
        self._head = function.handle, programs, 1, 1, function.threads, 1, 1, function.shared_bytes
        self._tail = ctypes.addressof(self._addresses), 0
        self._launch, self._lock = _cuda().cuLaunchKernel, threading.Lock()
        self._maps = None
        if function.tensor_maps:
            self._maps = _TensorMaps(function.tensor_maps, arrays)
            self._addresses[self._pointers.stop] = self._maps.address

    def __call__(self, pointers: list[Any], stream: int) -> None:
        with self._lock:
            self._values[self._pointers] = pointers
            if self._maps:
                self._maps.point_at(pointers)
            _checked(self._launch(*self._head, stream, *self._tail))
