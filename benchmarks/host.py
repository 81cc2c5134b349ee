"""How long an eager torch call holds the host. Run `python -m benchmarks.host`.

It has a process of its own, because launches stay slower once the profiler has run.
"""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

import torch_bridge
from benchmarks.clock import ON_GPU, finish
from benchmarks.ops import normal, rule_inputs
from benchmarks.serving import make_layer


def host_microseconds(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """The median over short bursts of calls, in which the GPU's queue never fills.

    The calls take turns, so that no one of them meets the slow start of a host that was idle.
    """
    times = defaultdict(list)
    for _ in range(100):
        for name, call in calls.items():
            finish(call)
            for _ in range(10):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own) * 1e6 for name, own in times.items()}


def main() -> None:
    if not ON_GPU:
        sys.exit("The host's share of a call can only be told apart with a GPU.")
    step = rule_inputs(1, 1, (16, 32)) | {"initial_state": normal(1, 32, 128, 128).float()}
    prompt = rule_inputs(1, 8192, (16, 32))
    trained = {name: x.detach().requires_grad_() for name, x in prompt.items()}
    decode, chunked = torch_bridge.recurrent_gated_delta_rule, torch_bridge.chunk_gated_delta_rule
    slots = torch.zeros(1, dtype=torch.int32, device="cuda")
    layer = make_layer()
    token, cache = normal(1, 1, layer.hidden_size), layer.init_cache(1)
    calls = {
        "decode step": partial(decode, **step, output_final_state=True),
        "decode step, through torch.ops": partial(
            torch.ops.q7x2.recurrent_gated_delta_rule, **step, output_final_state=True
        ),
        "decode step in a pool": partial(decode, **step, state_indices=slots),
        "layer's decode step": partial(torch.no_grad()(layer), token, cache=cache),
        "chunked forward": partial(chunked, **prompt),
        "chunked forward, recording a gradient": partial(chunked, **trained),
        "chunked forward and backward": lambda: torch.autograd.grad(
            chunked(**trained)[0], list(trained.values()), prompt["v"]
        ),
    }
    print(torch.cuda.get_device_name())
    for name, us in host_microseconds(calls).items():
        print(f"{name:40}{us:8.0f} µs")


if __name__ == "__main__":
    main()
