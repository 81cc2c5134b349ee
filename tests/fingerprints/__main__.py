"""Lists the kernels that have changed since they passed on a GPU, and fails if there are any."""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

# The result must not depend on a GPU, or on the assembler that comes with JAX's CUDA plugin.
os.environ["JAX_PLATFORMS"] = "cpu"
sys.modules.update(dict.fromkeys(["jax_cuda12_plugin", "jax_cuda13_plugin"]))

import jax  # noqa: E402

from tests.fingerprints import lowering, record  # noqa: E402
from tests.fingerprints.calls import FROM_TORCH, OPS, calls  # noqa: E402


def fingerprints(patterns, jobs):
    """For each call, its tests, and the name of each fingerprint."""
    chosen = {name: x for name, x in calls().items() if any(word in name for word in patterns)}
    if not chosen:
        sys.exit(f"No call has any of {patterns} in its name.")
    traces = {name: lowering.Trace(call) for name, call in chosen.items()}
    variants = list({x: None for trace in traces.values() for x in trace.variants})
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        found = dict(zip(variants, pool.map(lowering.fingerprint, variants), strict=True))
    entries = {}
    for name, trace in traces.items():
        names = {found[x]: x.kernel.name for x in trace.variants}
        entries[name] = chosen[name].tests, names | {trace.wiring: "grids and wiring"}
    glue = {lowering.launch_from_xla(): "custom calls"}
    return entries | {"launch from XLA": ([f"{OPS}pools.py", *FROM_TORCH], glue)}


def report(entries, verified):
    """Prints what is not among the verified fingerprints. Returns whether there is any."""
    tests, calls = set(), []
    for call, (own_tests, names) in entries.items():
        if changed := [name for x, name in names.items() if x not in verified]:
            print(f"{call}: {', '.join(dict.fromkeys(changed))}")
            tests.update(own_tests)
            calls.append(call)
    if tests:
        option = "--mosaic " if all("mosaic" in call for call in calls) else ""
        print("\nThese have changed since they passed on a GPU. On an H100 or H200, run:\n")
        print(f'make verify TESTS="{option}{" ".join(sorted(tests))}"')
    else:
        print(f"The kernels of all {len(entries)} calls are as they passed on a GPU.")
    return bool(tests)


def main():
    parser = argparse.ArgumentParser("python -m tests.fingerprints", description=__doc__)
    parser.add_argument("calls", nargs="*", default=[""], help="only those with this in the name")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 8))
    parser.add_argument("--json", action="store_true", help="print the fingerprints instead")
    arguments = parser.parse_args()
    (version,) = record.read(record.VERIFIED)["jax"]
    if arguments.json:
        print(json.dumps(fingerprints(arguments.calls, arguments.jobs)))
    elif version != jax.__version__:
        sys.exit(f"The record is for JAX {version}, not {jax.__version__}. Run: make unverified")
    else:
        entries = fingerprints(arguments.calls, arguments.jobs)
        sys.exit(report(entries, record.known(record.VERIFIED)))


if __name__ == "__main__":
    main()
