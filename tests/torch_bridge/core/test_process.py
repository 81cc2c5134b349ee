"""The bridge as a guest in someone's process: threads, forks, import order and memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_bridge
from tests.support.samples import results_and_gradients, samples


def run(program, **environment):
    inherited = {k: v for k, v in os.environ.items() if k != "XLA_PYTHON_CLIENT_PREALLOCATE"}
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_calls_from_several_threads(device):
    def call(seed):
        args, kwargs = samples(device, seed=seed)["chunk_gated_delta_rule"][1]
        return results_and_gradients(torch_bridge.chunk_gated_delta_rule, args, kwargs)

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(call, range(24)))
    for seed, got in enumerate(found):
        assert all(map(torch.equal, got, call(seed)))


@pytest.mark.parametrize("imports", ["torch, jax", "jax, torch"])
def test_a_data_loader_that_forks(device, imports):
    done = run(f"""
import {imports}, torch_bridge
from torch.utils.data import DataLoader

def norm(x):
    return torch_bridge.gated_rmsnorm(x, x)

rows = torch.ones(8, 4)
for epoch in range(2):
    for batch in DataLoader(rows, 4, num_workers=2, multiprocessing_context="fork"):
        assert norm(batch.to("{device}")).min() > 0.7
try:
    in_worker = lambda batch: norm(batch[0])
    list(DataLoader(rows, num_workers=1, collate_fn=in_worker, multiprocessing_context="fork"))
except RuntimeError as error:
    print(error)
""")
    assert "forked after JAX had started" in done.stdout
    assert "os.fork()" not in done.stderr


USE_BOTH_PATHS = """
import os, torch, torch_bridge
x = torch.ones(4096, 1024, device="cuda")
for implementation in (None, "xla"):
    torch_bridge.gated_rmsnorm(x, x, implementation=implementation)
free, total = torch.cuda.mem_get_info()
"""


@pytest.mark.gpu
@pytest.mark.large
def test_torch_can_still_take_most_of_the_card():
    run(
        USE_BOTH_PATHS
        + """
torch.empty(int(0.9 * total), dtype=torch.uint8, device="cuda")
assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
"""
    )


@pytest.mark.gpu
@pytest.mark.large
def test_a_memory_setting_of_the_user_stands():
    run(USE_BOTH_PATHS + "assert free < 0.7 * total", XLA_PYTHON_CLIENT_MEM_FRACTION="0.3")


@pytest.mark.gpu
def test_compiled_kernels_persist_between_processes(tmp_path):
    program = """
import torch, torch_bridge
x = torch.ones({}, 64, device="cuda")
torch_bridge.gated_rmsnorm(x, x)
"""
    found = []
    for rows in (5, 900):
        run(program.format(rows), TRITON_CACHE_DIR=str(tmp_path))
        found.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.cubin")})
    assert len(found[0]) == 1
    assert found[0] == found[1]


def test_the_compile_cache_on_disk_follows_an_ops_defaults(tmp_path):
    program = """
import torch, torch_bridge
from torch._dynamo.utils import counters

@torch_bridge.jax_op("edited::cap")
def cap(x, *, most={}):
    return x.clip(max=most)

print(torch.compile(lambda x: cap(x))(torch.tensor(100.0)).item())
print(counters["aot_autograd"]["autograd_cache_hit"])
"""
    found = [
        run(program.format(most), TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).stdout.split()
        for most in (30.0, 2.0, 2.0)
    ]
    assert found == [["30.0", "0"], ["2.0", "0"], ["2.0", "1"]]
