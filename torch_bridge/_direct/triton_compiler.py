"""Compiles Triton IR with the `triton` package, whose private interfaces stay in this module.

The package keeps what it compiles on disk, under `TRITON_CACHE_DIR` or `~/.triton/cache`.
"""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

from q7x2_jax._extras import needs
from torch_bridge._direct.binary import Binary


def compile_ir(text: str, *, name: str, capability: int, warps: int, stages: int) -> Binary:
    """Needs no GPU. Raises ImportError without the `triton` package."""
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

    compiled = triton.compile(
        Source(),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True},
    )
    metadata = compiled.metadata
    if getattr(metadata, "global_scratch_size", 0):
        raise NotImplementedError(f"Triton wants scratch memory for {name}")
    return Binary(metadata.name, compiled.asm["cubin"], 32 * metadata.num_warps, metadata.shared)
