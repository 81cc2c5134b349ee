"""Compiles and loads kernels, keeps them, and takes those of a call side by side."""

import contextlib
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from pallas_kernels.runtime.standalone import triton_ir
from torch_bridge._direct.binary import Binary
from torch_bridge._direct.driver import Context, Function, is_old
from torch_bridge._direct.mosaic_compiler import Source, compile_kernel
from torch_bridge._direct.triton_compiler import compile_ir


class Compilation:
    """One kernel, for one device."""

    def __init__(self, source: Source, capability: int, device: int) -> None:
        self.source, self._capability, self._device = source, capability, device
        self._helper: Future[Binary] | None = None
        self._function: Function | None = None

    @property
    def is_loaded(self) -> bool:
        return self._function is not None

    def start(self) -> None:
        """Leaves a Mosaic kernel to another process, and does not wait for it."""
        if self.source.kernel.mosaic and self._helper is None:
            helper = ThreadPoolExecutor(1, "q7x2")
            self._helper = helper.submit(self._compile, lower_here=False)
            helper.shutdown(wait=False)

    def binary(self) -> Binary:
        """After a helper's failure it tries again, when there may be memory for a CUDA context."""
        with contextlib.suppress(Exception):
            if self._helper is not None:
                return self._helper.result()
        return self._compile(lower_here=True)

    def function(self) -> Function:
        if self._function is None:
            binary = self.binary()
            with Context(self._device):
                self._function, self._helper = Function(binary), None
        return self._function

    def _compile(self, *, lower_here: bool) -> Binary:
        kernel = self.source.kernel
        if not kernel.mosaic:
            return compile_ir(
                triton_ir(*self.source),
                name=kernel.name,
                capability=self._capability,
                warps=kernel.warps,
                stages=kernel.stages,
                old_driver=is_old(),
                fuses=not kernel.same_bits,
            )
        if is_old():
            raise NotImplementedError("they need an NVIDIA driver for CUDA 13")
        return compile_kernel(self.source, self._device, lower_here=lower_here)


compilation_of = lru_cache(maxsize=512)(Compilation)


def load_together(needed: Iterable[Compilation], upcoming: Iterable[Compilation]) -> None:
    """Loads the first, while the Mosaic kernels among the second go on compiling.

    A failure is not raised here. That kernel is compiled again, alone, when it is asked for.
    """
    now, later = ([x for x in dict.fromkeys(xs) if not x.is_loaded] for xs in (needed, upcoming))
    # The threads here share an interpreter, so it lowers only one Mosaic kernel.
    own = next((x for x in now if x.source.kernel.mosaic), None)
    for compilation in (x for x in now + later if x is not own):
        compilation.start()
    if len(now) > 1:
        with ThreadPoolExecutor(len(now), "q7x2") as threads:
            for compilation in now:
                threads.submit(compilation.function)
