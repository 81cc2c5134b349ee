"""JAX's CUDA plugin compiles kernels as the bridge and XLA ask it to, with no GPU at hand."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import pytest
import torch

from pallas_kernels.runtime.card import H100
from pallas_kernels.runtime.launch import launch_p
from pallas_kernels.runtime.mosaic import _mosaic_bytecode
from pallas_kernels.runtime.standalone import Operand
from q7x2_jax import chunk_gated_delta_rule
from tests.support.jobs import program_for
from torch_bridge._direct import compilation, mosaic_compiler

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
    monkeypatch.setattr(compilation, "is_old", lambda: False)


def launches(sizes=(128, 128), g=(), length=8192, backward=True, **options):
    k, v = (torch.empty(1, length, 2, x, dtype=torch.bfloat16, device="meta") for x in sizes)
    beta = torch.empty(1, length, 2, device="meta")
    gates = {"g": beta.new_empty(*beta.shape, *g), "beta": beta} | options
    steps = program_for(chunk_gated_delta_rule, (k, k, v), gates, H100, backward=backward).steps
    return [x for x in steps if getattr(x.params.get("kernel"), "mosaic", False)]


def sources(**call):
    return [
        mosaic_compiler.Source(
            x.params["kernel"], *(tuple(map(Operand.of, y)) for y in (x.inputs, x.outputs))
        )
        for x in launches(**call)
    ]


def serialises_products(ptx):
    """The assembler also refuses an instruction that is newer than the version in the header."""
    command = ["ptxas", "-arch=sm_90a", "-", "-o", os.devnull]
    return re.search(
        b"C751[12]", subprocess.run(command, input=ptx, capture_output=True, check=True).stderr
    )


CALLS = {
    "forward": {"backward": False},
    "backward": {},
    "other heads": {"sizes": (96, 192), "length": 64},
    "channel gates": {"g": (128,), "length": 64},
    "tree": {"cu_seqlens": torch.arange(9).to("meta"), "parents": torch.arange(8).to("meta")},
    "same bits": {"batch_invariant": True, "normalize_qk": True},
    "same bits, channel gates": {"batch_invariant": True, "g": (128,), "length": 64},
}


@pytest.mark.parametrize("call", CALLS)
def test_each_kernel_becomes_ptx_that_cuda_13s_first_driver_reads(call, monkeypatch):
    found = [compilation.Compilation(x, 90, 0) for x in sources(**CALLS[call])]
    assert len(found) >= 2
    compilation.load_together([], found)
    monkeypatch.setattr(mosaic_compiler, "mosaic_module", None)  # The helpers lower them all.
    for kernel, ptx in ((x.source.kernel, x.binary().image) for x in found):
        assert re.match(rb"\.version 9\.0\s+\.target sm_90a", ptx) and b"wgmma" in ptx
        assert not serialises_products(ptx), kernel.name


@pytest.mark.parametrize("call", [{}, {"batch_invariant": True}, {"g": (128,)}], ids=str)
def test_the_products_also_overlap_where_xla_compiles_the_sizes_in(call, monkeypatch):
    *_, step = launches(backward=False, **call)
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in step.inputs]
    module = _mosaic_bytecode(partial(launch_p.bind, **step.params), specs)
    monkeypatch.setattr(mosaic_compiler, "mosaic_module", lambda *_: (module, 0, ()))
    text = mosaic_compiler._compile(sources(backward=False, **call)[-1], 0, True)
    assert "wgmma" in text and not serialises_products(text.partition("\n")[2].encode())


def test_a_kernel_is_the_same_wherever_it_is_lowered():
    (source,) = sources(length=64, backward=False)
    here, apart = (mosaic_compiler._compile(source, 0, x) for x in (True, False))
    assert here == apart


def test_xla_compiles_the_rule_for_blackwell_without_the_products_that_race(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # The program registers the plugin itself.
    arguments = mosaic_compiler.plugin_path(), "NVIDIA B200", "100", tmp_path
    subprocess.run([sys.executable, "-m", "tests.support.xla_for_a_card", *arguments], check=True)
    ptx = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    assert ".entry delta_rule_scan" in ptx and ".entry kda_gradients" in ptx
    assert "mma.sync" in ptx and "tcgen05" not in ptx


def test_xla_keeps_about_as_much_for_a_lora_step_as_for_a_full_one(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    program = "tests.support.scratch_on_a_card", mosaic_compiler.plugin_path()
    full, lora = map(int, subprocess.check_output([sys.executable, "-m", *program]).split())
    assert lora < 1.25 * full


def test_a_failure_is_reported_with_what_is_known_of_it(monkeypatch):
    monkeypatch.setattr(mosaic_compiler, "mosaic_module", lambda *_: (b"no module", 0, ()))
    with pytest.raises(
        RuntimeError, match=rf"JAX {jax.__version__} did not compile delta_rule_fused, .*: \S"
    ):
        mosaic_compiler._compile(*sources(length=64, backward=False), 0, True)
