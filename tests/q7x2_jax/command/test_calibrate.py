from pathlib import Path

import pytest

from q7x2_jax.cost import _calibration
from tests.support import HAS_GPU


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_it_needs_a_gpu(q7x2):
    result = q7x2("calibrate -o card.json")
    assert (result.exit_code, list(Path().iterdir())) == (2, [])
    assert result.stderr.startswith("error: calibration needs an NVIDIA GPU")


def test_progress_and_summary_go_to_their_own_streams(q7x2, monkeypatch):
    def calibrate(output, *, progress):
        progress("[1/2] matmul")
        return f"Wrote {output}"

    monkeypatch.setattr(_calibration, "calibrate", calibrate)
    result = q7x2("calibrate -o card.json")
    assert (result.stdout, result.stderr) == ("Wrote card.json\n", "[1/2] matmul\n")
    assert q7x2("calibrate -o a/card.json").stderr.startswith("error: cannot write a/card.json")
