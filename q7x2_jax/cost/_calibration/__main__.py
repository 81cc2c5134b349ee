"""Fits a profile again from stored measurements, as is needed when a formula changes."""

import argparse
import sys
from pathlib import Path

from q7x2_jax.cost._calibration import refit


def main() -> None:
    parser = argparse.ArgumentParser("python -m q7x2_jax.cost._calibration", description=__doc__)
    parser.add_argument("source", type=Path, help="a calibrated profile, or its measurements")
    parser.add_argument("output", type=Path, help="the profile to write")
    given = parser.parse_args()
    try:
        print(refit(given.source, given.output))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
