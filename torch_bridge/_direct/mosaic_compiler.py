"""Compiles Mosaic GPU modules with JAX's CUDA plugin, whose private interfaces stay in this module.

The plugin would launch a kernel for one shape only, and keeps nothing on disk. So its PTX is taken,
and kept in `~/.cache/q7x2`, or under `XDG_CACHE_HOME`. The driver has a cache for the rest.
"""

import contextlib
import hashlib
import importlib
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import jax
import torch

from pallas_kernels.runtime.standalone import MosaicModule
from q7x2_jax._core.extras import command
from torch_bridge._direct.binary import Binary

_MOST_FILES = 256  # Of about half a megabyte.

_PTX_VERSION = 9, 0  # What every driver for CUDA 13 reads.

# The plugin gives PTX only by printing it, so it runs in a process of its own.
_COMPILE = """
import ctypes, sys
cuda, context, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), int(sys.argv[2])
if status := cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
    sys.exit(f"CUDA failed to start, with error {status}")
cuda.cuCtxSetCurrent(context)
module = sys.stdin.buffer.read()
ctypes.CDLL(sys.argv[1]).MosaicGpuCompile(module, len(module))
"""

# Before JAX 0.11.1, Mosaic looks for LLVM's GPU target before it has registered it. XLA registers
# it when it compiles anything, for which a description of a GPU is enough.
_REGISTER_TARGET = """
import sys
sys.path[:] = sys.argv[3:]
import jax
from jax._src import xla_bridge
from jax._src.lib import xla_client
from jax.experimental import topologies
xla_bridge.discover_pjrt_plugins = lambda: None
xla_bridge.register_plugin("cuda", library_path=sys.argv[1])
xla_client.initialize_pjrt_plugin("cuda")
card = 'gpu_device_info { cuda_compute_capability { major: 9 } } platform_name: "CUDA"'
(gpu,) = topologies.get_topology_desc("", "cuda", target_config=card, topology="1x1x1").devices
x = jax.ShapeDtypeStruct((), "int32", sharding=jax.sharding.SingleDeviceSharding(gpu))
jax.jit(lambda x: x).lower(x).compile()
"""


@cache
def plugin_path() -> str | None:
    for version in (13, 12):
        with contextlib.suppress(ImportError):
            return importlib.import_module(f"jax_plugins.xla_cuda{version}")._get_library_path()
    return None


def compile_module(module: MosaicModule, *, name: str, warps: int, arguments: int) -> Binary:
    """Compiles for torch's current device. `arguments` is the number of sizes and pointers."""
    digest = hashlib.sha256(jax.__version__.encode() + module.bytecode).hexdigest()
    file = f"{name}-{digest[:32]}.ptx"
    ptx = _read(file)
    if ptx is None:
        ptx = _compile(module.bytecode, name)
        _keep(file, ptx)
    ptx = re.sub(r"^\.version (\d+)\.(\d+)", _readable_version, ptx, count=1)
    entry = re.search(r"\.entry (\w+)\(([^)]*)\)", ptx)
    *words, maps = entry[2].split(",") if entry else [""]
    if entry is None or len(words) != arguments or "[" not in maps or "[" in "".join(words):
        raise RuntimeError(f"JAX {jax.__version__} passes {name} its arguments in an unknown way")
    return Binary(entry[1], ptx.encode(), 32 * warps, module.shared_bytes, module.tensor_maps)


def _readable_version(found: re.Match[str]) -> str:
    """Mosaic names the installed assembler's version, which may be newer than the driver."""
    return ".version {}.{}".format(*min(_PTX_VERSION, (int(found[1]), int(found[2]))))


def _compile(bytecode: bytes, name: str) -> str:
    # Without its runtime library, the plugin stops before it loads the kernel onto the GPU.
    dropped = "MOSAIC_GPU_DUMP", "MOSAIC_GPU_RUNTIME", "MOSAIC_GPU_NVSHMEM"
    inherited = {key: x for key, x in os.environ.items() if not key.startswith(dropped)}
    program = _REGISTER_TARGET * (jax.__version_info__ < (0, 11, 1)) + _COMPILE
    arguments = str(plugin_path()), str(torch.cuda.current_device()), *sys.path
    done = subprocess.run(
        [sys.executable, "-I", "-c", program, *arguments],
        input=bytecode,
        env=inherited | {"MOSAIC_GPU_DUMP_PTX": "1", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
    )
    _, start, rest = done.stdout.decode().partition(".version ")
    if not start or done.returncode:
        reason = done.stderr.decode(errors="replace")[-500:].strip() or (
            "it gives no reason, as when it finds no ptxas or libdevice. Those come with: "
            + command("jax_plugins")
        )
        raise RuntimeError(
            f"the CUDA plugin of JAX {jax.__version__} did not compile {name}, and ended with "
            f"status {done.returncode}: {reason}"
        )
    return start + rest


def _folder() -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "q7x2")


def _read(file: str) -> str | None:
    """Returns the cached PTX, or None if the file is missing or damaged."""
    with contextlib.suppress(OSError, RuntimeError, UnicodeError):
        header, _, ptx = (_folder() / file).read_text().partition("\n")
        if header == _header(ptx):
            return ptx
    return None


def _keep(file: str, ptx: str) -> None:
    with contextlib.suppress(OSError, RuntimeError):  # Without a cache it is only slower.
        _folder().mkdir(parents=True, exist_ok=True)
        (_folder() / file).write_text(f"{_header(ptx)}\n{ptx}")
        for old in sorted(_folder().glob("*.ptx"), key=os.path.getmtime)[:-_MOST_FILES]:
            old.unlink()


def _header(ptx: str) -> str:
    return f"// SHA-256 {hashlib.sha256(ptx.encode()).hexdigest()}"
