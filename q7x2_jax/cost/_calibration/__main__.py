"""Calibrates with a time limit, or fits a profile again from stored measurements."""

import argparse
import sys
import time
from pathlib import Path

from q7x2_jax.cost._calibration import calibrate, refit


def main() -> None:
    parser = argparse.ArgumentParser("python -m q7x2_jax.cost._calibration", description=__doc__)
    parser.add_argument("output", type=Path, metavar="FILE", help="the profile to write")
    parser.add_argument("--seconds", type=float, help="leave out what is not compiled by then")
    parser.add_argument("--refit", type=Path, metavar="SOURCE", help="use its measurements")
    given, start = parser.parse_args(), time.monotonic()

    def progress(step: str) -> None:
        print(f"{time.monotonic() - start:5.1f} s  {step}", file=sys.stderr, flush=True)

    try:
        if given.refit:
            print(refit(given.refit, given.output))
        else:
            print(calibrate(given.output, progress=progress, seconds=given.seconds), flush=True)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
