"""How long a patched model's first calls take. Run `python -m benchmarks.startup`.

The model has Qwen3.5-0.8B's shape. One process starts with empty caches on disk, and a second one
with what the first has left there.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import torch_bridge
from benchmarks.config import CONFIG

_CACHES = "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def run(title: str, is_patched: bool) -> None:
    with torch.device("cuda"):
        model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**CONFIG))
    model = model.to(torch.bfloat16).eval()
    ids = torch.randint(CONFIG["vocab_size"], (1, 8192), device="cuda")
    if is_patched:
        torch_bridge.patch_transformers(model)
    calls = {
        "generate": partial(model.generate, ids[:, :60], max_new_tokens=4),
        "long prompt": partial(model.generate, ids, max_new_tokens=1),
        "training step": lambda: model.train()(ids, labels=ids, use_cache=False).loss.backward(),
    }
    for name, call in calls.items():
        first, second = seconds(call), seconds(call)
        print(f"{title:12}{name:16}first {first:5.1f} s, second {second:5.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--plain", action="store_true", help="do not patch the model")
    is_patched = not parser.parse_args().plain
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU.")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(dict.fromkeys(_CACHES, folder))
        for title in ("cold cache", "warm cache"):
            process = multiprocessing.get_context("spawn").Process(
                target=run, args=(title, is_patched)
            )
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(process.exitcode)


if __name__ == "__main__":
    main()
