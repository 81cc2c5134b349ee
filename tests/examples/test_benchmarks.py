"""The benchmarks still run, and find q7x2's results right. Nothing here depends on a time."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

# The arguments, a pattern for a line of figures, and the number of those.
RUNS = [
    (["benchmarks", "256 tokens", "--only", "q7x2"], r"q7x2.* (forward|both) +\d", 4),
    (["benchmarks.parallel", "--tokens", "128", "--key-heads", "1"], r"(forward|both) +\d", 6),
    (["benchmarks.model", "^(packed step|batch 1)$", "--only", "q7x2"], r"of the peak", 2),
]


@pytest.mark.parametrize(("arguments", "line", "count"), RUNS, ids=[x[0][0] for x in RUNS])
def test_a_benchmark_runs_on_a_cpu(arguments, line, count):
    printed = subprocess.check_output(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )
    assert len(re.findall(line, printed)) == count, printed
