"""Compiles kernels, keeps them, and takes the Mosaic ones of a call side by side."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import lru_cache

import torch

from pallas_kernels.runtime.standalone import triton_ir
from torch_bridge._direct.binary import Binary
from torch_bridge._direct.driver import is_old
from torch_bridge._direct.mosaic_compiler import Source, compile_kernel
from torch_bridge._direct.triton_compiler import compile_ir

_helped_device: ContextVar[int | None] = ContextVar("helped_device", default=None)


@lru_cache(maxsize=512)
def binary_of(source: Source, capability: int) -> Binary:
    kernel, helped = source.kernel, _helped_device.get()
    if not kernel.mosaic:
        options = {"warps": kernel.warps, "stages": kernel.stages, "capability": capability}
        return compile_ir(triton_ir(*source), name=kernel.name, old_driver=is_old(), **options)
    if is_old():
        raise NotImplementedError("they need an NVIDIA driver for CUDA 13")
    device = torch.cuda.current_device() if helped is None else helped
    return compile_kernel(source, device, lower_here=helped is None)


def compile_together(sources: Iterable[Source], capability: int, device: int) -> None:
    """Helpers take the Mosaic kernels, if there are several, while this thread takes the others.

    A helper that fails says nothing. Its kernel is compiled again when it is asked for, alone, and
    so with the most memory for its CUDA context.
    """
    sources = list(dict.fromkeys(sources))
    mosaic = [x for x in sources if x.kernel.mosaic]
    with ThreadPoolExecutor(os.cpu_count(), "q7x2", _helped_device.set, (device,)) as helpers:
        for source in mosaic if len(mosaic) > 1 else ():
            helpers.submit(binary_of, source, capability)
        for source in sources:
            if not source.kernel.mosaic:
                binary_of(source, capability)
