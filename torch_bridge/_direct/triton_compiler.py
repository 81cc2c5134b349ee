"""Compiles Triton IR with the `triton` package, whose private interfaces stay in this module.

The package keeps what it compiles on disk, under `TRITON_CACHE_DIR` or `~/.triton/cache`.

CUDA 12's assembler, which the package brings, miscompiles some kernels that use Hopper's `wgmma`:
they give wrong values or leave their memory. So those stay PTX, for the driver to assemble.
"""

import hashlib
import re
import tempfile
from pathlib import Path
from typing import Any

from q7x2_jax._core.extras import needs
from torch_bridge._direct.binary import Binary


def compile_ir(
    text: str, *, name: str, capability: int, warps: int, stages: int, old_driver: bool = False
) -> Binary:
    """Compiles a kernel, which needs no GPU. Raises ImportError without the `triton` package.

    An `old_driver` has CUDA 12's assembler too, and gets Ampere's slower products in its place.
    """
    compiled = _compile(text, name, capability, num_warps=warps, num_stages=stages)
    image, ptx = compiled.asm["cubin"], compiled.asm["ptx"]
    if "wgmma." in ptx and re.search(r"^\.version 8\.", ptx, re.MULTILINE):  # CUDA 13 has PTX 9.
        if old_driver:
            compiled = _compile(text, name, 80, num_warps=warps, num_stages=stages, ptx_version=80)
        image = compiled.asm["ptx"].encode()
    metadata = compiled.metadata
    if getattr(metadata, "global_scratch_size", 0):
        raise NotImplementedError(f"Triton wants scratch memory for {name}")
    return Binary(metadata.name, image, 32 * metadata.num_warps, metadata.shared)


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
        return triton.compile(Source(), target=target, options=options | {"enable_fp_fusion": True})
    except triton.TritonError as error:  # Such as the assembler's, for a card that it lacks.
        raise RuntimeError(f"Triton did not compile {name}: {error}") from error
