"""Compiles Triton IR with the `triton` package, whose private interfaces stay in this module.

The package keeps what it compiles on disk, under `TRITON_CACHE_DIR` or `~/.triton/cache`.

Most kernels come as machine code. These stay PTX, for the driver to assemble:

- Those with Hopper's `wgmma`, if the package brings CUDA 12's assembler. It miscompiles some: they
  give wrong values or leave their memory.
- With Ampere's slower products: those for a driver from before CUDA 13, which has that assembler
  too and loads nothing from a newer one; and those for Blackwell's data-centre cards. Their own
  products race before Triton 3.8 (triton-lang/triton#10590), and 3.9 fails to compile some.
"""

import hashlib
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from q7x2_jax._core.extras import needs
from torch_bridge._direct.binary import Binary


def compile_ir(
    text: str,
    *,
    name: str,
    capability: int,
    warps: int,
    stages: int,
    old_driver: bool = False,
    fuses: bool = True,
) -> Binary:
    """Compiles a kernel, which needs no GPU. Raises ImportError without the `triton` package.

    Unless it `fuses`, products are rounded before sums and subnormals are kept, as under XLA.
    """
    rounding = dict.fromkeys(("enable_fp_fusion", "enable_reflect_ftz"), fuses)
    compile_for = partial(_compile, text, name, num_warps=warps, num_stages=stages, **rounding)
    compiled, stays_ptx = _choose_code(compile_for, capability, "tt.dot" in text, old_driver)
    image = compiled.asm["ptx"].encode() if stays_ptx else compiled.asm["cubin"]
    metadata = compiled.metadata
    if getattr(metadata, "global_scratch_size", 0):
        raise NotImplementedError(f"Triton wants scratch memory for {name}")
    return Binary(metadata.name, image, 32 * metadata.num_warps, metadata.shared)


def _choose_code(
    compile_for: Callable[..., Any], capability: int, has_products: bool, old_driver: bool
) -> tuple[Any, bool]:
    """The compiled kernel, and whether the driver is to assemble its PTX."""
    as_ampere = partial(compile_for, 80, ptx_version=80)
    if 100 <= capability < 120 and has_products:
        return as_ampere(), True
    compiled = compile_for(capability)
    has_wgmma = "wgmma." in compiled.asm["ptx"]
    is_cuda_12 = bool(re.search(r"^\.version 8\.", compiled.asm["ptx"], re.MULTILINE))
    if old_driver and (has_wgmma or not is_cuda_12):
        return as_ampere(), True
    return compiled, has_wgmma and is_cuda_12


def _compile(text: str, name: str, capability: int, **options: int) -> Any:
    with needs("triton", "A direct launch"):
        import triton
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget, Language
    from triton.compiler import ASTSource

    # Given a file of IR, `triton.compile` would skip its first passes. Among them is the one that
    # lets a product accumulate in place.
    class Source(ASTSource):
        def __init__(self) -> None:
            self.name, self.ext, self.language = name, "ttir", Language.TRITON

        def hash(self) -> str:
            return hashlib.sha256(text.encode()).hexdigest()

        def make_ir(self, *arguments: Any) -> Any:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"{name}.ttir")
                path.write_text(text)
                module = ir.parse_mlir_module(str(path), arguments[-1])
            module.context = arguments[-1]
            return module

    target = GPUTarget("cuda", capability, 32)
    try:
        return triton.compile(Source(), target=target, options=options)
    except triton.TritonError as error:  # Such as the assembler's, for a card that it lacks.
        raise RuntimeError(f"Triton did not compile {name}: {error}") from error
