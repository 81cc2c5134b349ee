"""Fits the H100's profile again from the measurements that it holds. Run `make refit`."""

import json

from q7x2_jax._core.cost.profile_file import built_in
from q7x2_jax.cost._calibration import write_profile


def refit(source, output):
    return write_profile(output, json.loads(source.read_text())["calibration"])


if __name__ == "__main__":
    print(refit(built_in()["H100"], built_in()["H100"]))
