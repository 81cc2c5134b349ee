"""One suite for every machine: without a GPU, the kernels run in the Pallas interpreter."""

import gc
import os
from importlib import util
from pathlib import Path

# Workers share the GPU with each other and with torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax
import pytest

# Most of the time goes to compiling small programs for the CPU. A flag that XLA lacks is fatal.
QUICK = ["--xla_llvm_disable_expensive_passes=true", "--xla_cpu_parallel_codegen_split_count=1"]
if util.find_spec("jax_plugins") is None:  # It would change the code that a GPU runs, too.
    QUICK.append("--xla_backend_optimization_level=0")
if jax.__version_info__ < (0, 11):
    QUICK.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*QUICK, os.getenv("XLA_FLAGS", "")])

jax.config.update("jax_num_cpu_devices", 8)  # Only the tests of sharding use more than the first.

gc.set_threshold(100_000, 20, 100)  # Tracing makes many objects, and collecting took a tenth.

from tests.support import HAS_GPU, HAS_HOPPER  # noqa: E402


def pytest_configure(config):
    """Compiled programs are kept in pytest's cache, which `--cache-clear` empties."""
    if hasattr(config, "cache") and jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("hopper") and not HAS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each compiled kernel takes a few memory mappings, and Linux gives a process 65,530."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(params=["xla", "triton"])
def implementation(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
