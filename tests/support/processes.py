"""Runs a program in two processes, which talk over loopback only."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path


def run_two(*arguments, **environment):
    """Each process's output. It gets its rank as the last argument."""
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    own = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2)]
        processes = []
        for rank, log in enumerate(logs):
            processes.append(
                subprocess.Popen(
                    [sys.executable, *map(str, arguments), str(rank)],
                    cwd=Path(__file__).parents[2],
                    env=inherited | own | environment,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                )
            )
            stack.callback(processes[-1].kill)
        codes = [process.wait(timeout=280) for process in processes]
        outputs = [log.seek(0) or log.read() for log in logs]
    assert codes == [0, 0], "\n".join(outputs)
    return outputs
