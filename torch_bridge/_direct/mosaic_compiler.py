"""Compiles Mosaic GPU modules with JAX's CUDA plugin, in a process that runs `mosaic_helper`.

The plugin would launch a kernel for one shape only, and keeps nothing on disk. So its PTX is taken,
and kept in `~/.cache/q7x2`, or under `XDG_CACHE_HOME`. The driver has a cache for the rest.
"""

import contextlib
import hashlib
import importlib
import json
import os
import pickle
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax

import pallas_kernels
from pallas_kernels.runtime.launch import Kernel, LeafKind
from pallas_kernels.runtime.standalone import Operand, TensorMap, mosaic_module
from q7x2_jax._core.extras import command
from torch_bridge._core.compile_cache import source_hash
from torch_bridge._direct import mosaic_helper
from torch_bridge._direct.binary import Binary

_MOST_FILES = 256  # Of about half a megabyte.

_PTX_VERSION = 9, 0  # What every driver for CUDA 13 reads.


@cache
def plugin_path() -> str | None:
    for version in (13, 12):
        with contextlib.suppress(ImportError):
            return importlib.import_module(f"jax_plugins.xla_cuda{version}")._get_library_path()
    return None


class Source(NamedTuple):
    """All that a compiled kernel depends on, besides the code."""

    kernel: Kernel
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]


def compile_kernel(source: Source, device: int, *, lower_here: bool) -> Binary:
    """Lowering takes seconds. The helper can do it in parallel, but has to import JAX first."""
    kernel, file = source.kernel, _file(source)
    text = _read(file)
    if text is None:
        text = _compile(source, device, lower_here)
        _keep(file, text)
    launch, ptx = text.split("\n", 1)
    shared_bytes, described = json.loads(launch)
    tensor_maps = tuple(
        TensorMap._make(tuple(x) if isinstance(x, list) else x for x in own) for own in described
    )
    arguments = kernel.leaves.count(LeafKind.SIZE) + len(source.inputs) + len(source.outputs)
    ptx = re.sub(r"^\.version (\d+)\.(\d+)", _readable_version, ptx, count=1)
    entry = re.search(r"\.entry (\w+)\(([^)]*)\)", ptx)
    *words, maps = entry[2].split(",") if entry else [""]
    if entry is None or len(words) != arguments or "[" not in maps or "[" in "".join(words):
        raise RuntimeError(
            f"JAX {jax.__version__} passes {kernel.name} its arguments in an unknown way"
        )
    return Binary(entry[1], ptx.encode(), 32 * kernel.warps, shared_bytes, tensor_maps)


def _readable_version(found: re.Match[str]) -> str:
    """Mosaic names the installed assembler's version, which may be newer than the driver."""
    return ".version {}.{}".format(*min(_PTX_VERSION, (int(found[1]), int(found[2]))))


def _file(source: Source) -> str:
    """The cache file's name, computed without lowering the kernel."""
    kernel, function = source.kernel, source.kernel.function
    code = jax.__version__, source_hash(pallas_kernels.__file__), function.__module__
    key = code, kernel.arguments, kernel.leaves, kernel.warps, source.inputs, source.outputs
    return f"{kernel.name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.ptx"


def _compile(source: Source, device: int, lower_here: bool) -> str:
    """A line of JSON with the shared memory's size and the tensor maps, and then the PTX."""
    arguments = plugin_path(), device, jax.__version_info__ < (0, 11, 1), *sys.path
    with subprocess.Popen(
        [sys.executable, "-I", mosaic_helper.__file__, *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as helper:
        given: object = pickle.dumps(tuple(source))
        if lower_here:
            bytecode, shared_bytes, tensor_maps = mosaic_module(*source)
            given = bytecode, shared_bytes, [tuple(x) for x in tensor_maps]
        printed, errors = helper.communicate(pickle.dumps(given))
    found = re.search(r"^launch ([^\n]*\n).*?(\.version .*)", printed.decode(), re.M | re.S)
    if not found or helper.returncode:
        reason = errors.decode(errors="replace")[-500:].strip() or (
            "it gives no reason, as when it finds no ptxas or libdevice. Those come with: "
            + command("jax_plugins")
        )
        raise RuntimeError(
            f"the CUDA plugin of JAX {jax.__version__} did not compile {source.kernel.name}, and "
            f"ended with status {helper.returncode}: {reason}"
        )
    return found[1] + found[2]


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
