"""JAX's CUDA plugin compiles the Mosaic kernels as the bridge asks it to, with no GPU at hand."""

import os
import re
import subprocess
from pathlib import Path

import jax
import pytest
import torch

from pallas_kernels.runtime.card import H100
from pallas_kernels.runtime.standalone import Operand
from q7x2_jax import chunk_gated_delta_rule
from tests.support.jobs import program_for
from torch_bridge._direct import mosaic_compiler, plan

pytestmark = pytest.mark.plugin

# All that the plugin asks of the driver. Attribute 75 is the major compute capability.
DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = context; return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuDeviceGetAttribute(int *value, int key, int device) { *value = 9 * (key == 75); return 0; }
"""


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """A stand-in for an H100's driver, and the assembler that pip brings with the plugin."""
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    tools = Path(mosaic_compiler.plugin_path()).parents[2] / "nvidia/cu13/bin"
    monkeypatch.setenv("PATH", str(tools), prepend=os.pathsep)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(plan, "is_old", lambda: False)


@pytest.mark.parametrize("backward", [False, True])
def test_each_kernel_becomes_ptx_that_cuda_13s_first_driver_reads(backward, tmp_path):
    k = torch.empty(1, 8192, 2, 128, dtype=torch.bfloat16, device="meta")
    gates = dict.fromkeys(["g", "beta"], torch.empty(1, 8192, 2, device="meta"))
    steps = program_for(chunk_gated_delta_rule, (k, k, k), gates, H100, backward=backward).steps
    kernels = {x.params["kernel"]: x for x in steps if getattr(x.params.get("kernel"), "mosaic", 0)}
    assert len(kernels) >= 2
    for kernel, step in kernels.items():
        operands = (tuple(map(Operand.of, x)) for x in (step.inputs, step.outputs))
        ptx = plan._binary(kernel, *operands, 90).image
        assert re.match(rb"\.version 9\.0\s+\.target sm_90a", ptx) and b"wgmma" in ptx
        # The assembler refuses an instruction that is newer than the version in the header.
        (source := tmp_path / "kernel.ptx").write_bytes(ptx)
        command = ["ptxas", "-arch=sm_90a", source, "-o", os.devnull]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert not re.search("C751[12]", report), f"ptxas serialises the products of {kernel.name}"


def test_a_failure_is_reported_with_what_is_known_of_it():
    with pytest.raises(RuntimeError, match=rf"JAX {jax.__version__} did not compile it, .*: \S"):
        mosaic_compiler._compile(b"no module", "it")
