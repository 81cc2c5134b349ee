"""Checks and times q7x2 beside the peers that are installed."""

import argparse
import dataclasses
import json
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

import torch

from benchmarks import clock, contest, schedule
from benchmarks.schedule import CASES

_PACKAGES = ("jax", "torch", "triton", "transformers", "fla-core", "flash-qla")
_PACKAGES += "flashinfer-python", "attn-gym"
_ROW = "{:36} {:13} {:8} {:>10} {:>8} {:>9} {:>8} {:>8}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="?", default="", help=f"a pattern over: {'; '.join(CASES)}")
    parser.add_argument("--only", default="", help="a pattern over the contenders' names")
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's time")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        help="compile this many cases at once; one is timed at a time",
    )
    arguments = parser.parse_args()
    cases = [name for name in CASES if re.search(arguments.cases, name)]
    if not cases:
        parser.error(f"no case matches {arguments.cases!r}")

    bandwidth = clock.copy_bytes_per_microsecond()
    installed = {x.name: x.version for x in metadata.distributions() if x.name}
    machine = {
        "device": torch.cuda.get_device_name() if clock.ON_GPU else f"CPU ({platform.machine()})",
        "copy TB/s": round(bandwidth / 1e6, 3),
        **{name: installed[name] for name in _PACKAGES if name in installed},
    }
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    print(
        _ROW.format("case", "contender", "passes", "µs", "of floor", "peak MiB", "first s", "error")
    )
    figures = []
    for figure in schedule.run(cases, arguments.only, arguments.jobs):
        figures.append(figure)
        _print(figure, bandwidth, arguments.kernels)
        if arguments.json:
            rows = [dataclasses.asdict(x) for x in figures]
            arguments.json.write_text(json.dumps({"machine": machine, "figures": rows}, indent=1))
    is_wrong = any(x.us is None and x.contender.startswith("q7x2") for x in figures)
    return int(is_wrong or {x.case for x in figures} != set(cases))


def _print(figure: contest.Figure, bandwidth: float, kernels: bool) -> None:
    def cell(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    share = figure.least_bytes / bandwidth / figure.us if figure.us and figure.least_bytes else None
    row = _ROW.format(
        figure.case,
        figure.contender,
        figure.passes,
        "WRONG" if figure.us is None else f"{figure.us:.1f}",
        cell(share, ".0%"),
        cell(figure.peak_mib, ".0f"),
        f"{figure.first_call_s:.1f}",
        f"{figure.error:.1e}",
    )
    print(row, flush=True)
    if kernels and figure.kernels:
        print("   ", ", ".join(f"{name[:32]} {us:.1f}" for name, us in figure.kernels.items()))


if __name__ == "__main__":
    sys.exit(main())
