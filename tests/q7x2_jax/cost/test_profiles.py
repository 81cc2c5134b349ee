"""Device profiles, and their stored format."""

import json
import shutil

import jax
import jax.numpy as jnp
import pytest

from q7x2_jax import chunk_gated_delta_rule
from q7x2_jax.cost import _profile_file, estimate
from tests.support.devices import PLAIN, write_profile

X = jax.ShapeDtypeStruct((1000, 1000), jnp.bfloat16)

# Users keep such files, so this text must give these times in every release.
FORMAT_1 = """{
 "format": 1, "name": "mine", "source": "made up for a test", "launch_us": 1,
 "memory_gb_per_s": 1000, "tflops": {"bfloat16": 100, "float32": 10},
 "kinds": {
  "matmul": {"launch_us": 3, "arithmetic": 0.5},
  "elementwise": {"memory": 0.8},
  "chunk_gated_delta_rule": {"launch_us": 5, "arithmetic": 0.1, "memory": 1, "step_us": 2},
  "an op of a later release": {}
 },
 "calibration": {"anything": []}
}"""


def test_format_1(tmp_path):
    def fn(x):
        q, g = jnp.zeros((1, 640, 1, 128), x.dtype), jnp.zeros((1, 640, 1))
        return -(x @ x), chunk_gated_delta_rule(q, q, q, g=g, beta=g)

    (path := tmp_path / "mine.json").write_text(FORMAT_1, encoding="utf-8-sig")
    report = estimate(fn, X, device=str(path))
    rule = 5 + 640 * 163_840 / 1e7 + 10 * 2
    assert [x.duration_us for x in report.events] == pytest.approx([3 + 40, 1 + 5, rule])
    assert (report.device, report.source) == ("mine", "made up for a test")


def test_built_in_devices_differ_as_their_memories_do():
    x = jax.ShapeDtypeStruct((1 << 32,), jnp.bfloat16)
    h100, h200, a100 = (estimate(jnp.sin, x, device=d).total_us for d in ("H100", "h200", "A100"))
    assert (h100 / h200, a100 / h100) == pytest.approx((4800 / 3350, 3350 / 2039), rel=0.01)


@pytest.mark.parametrize("name", ["H100", "H200", "A100"])
def test_a_built_in_profile_says_whether_it_was_measured(name):
    data = json.loads(_profile_file.built_in()[name].read_text())
    source = estimate(jnp.sin, X, device=name).source
    assert source.startswith("calibrated on" if "calibration" in data else "not measured")


def test_kinds_may_come_from_a_built_in_device(tmp_path, monkeypatch):
    (folder := tmp_path / "devices").mkdir()
    kinds = {"matmul": {"launch_us": 7}, "elementwise": {"launch_us": 9}}
    shutil.move(write_profile(tmp_path, kinds=kinds), folder / "h100.json")
    monkeypatch.setattr(_profile_file, "_DEVICES", folder)
    device = write_profile(tmp_path, kinds_from="H100", kinds={"elementwise": {"launch_us": 1}})
    report = estimate(lambda x: -(x @ x), X, device=device)
    assert [x.duration_us for x in report.events] == [7 + 750, 1 + 500]
    assert report.source.endswith("efficiencies from the H100 profile")


def changed(**changes):
    return json.dumps({key: x for key, x in (PLAIN | changes).items() if x is not None})


BAD_FILES = {
    "not JSON": ["", "{", "[" * 100_000, b"\xff\x00\xfe"],
    "must be a JSON object": ["[]", changed(kinds=[]), changed(kinds={"a\nb": 1})],
    "reads format 1": [changed(format=2, more=1), changed(format=True)],
    "lacks the key 'format'": [changed(format=None)],
    "lacks the key 'float32'": [changed(tflops={"bfloat16": 1})],
    "has the key 'bandwidth'": [changed(bandwidth=1), changed(kinds={"x": {"bandwidth": 1}})],
    "memory_gb_per_s must be a number": [
        changed(memory_gb_per_s=x) for x in (0, -1, "8", True, float("nan"), float("inf"), 10**400)
    ],
    "name must be a line of text": [changed(name=3), changed(name="\x1b[2J")],
    "kinds_from must be one of": [changed(kinds_from="other.json")],
    "larger than 4 MiB": [" " * (5 << 20)],
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_line(tmp_path, message):
    path = tmp_path / "bad.json"
    for content in BAD_FILES[message]:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with pytest.raises(
            ValueError, match=f"^bad device profile .*bad.json.*{message}"
        ) as caught:
            estimate(jnp.sin, X, device=path)
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize("device", ["B300", "", ".", "a\0b"])
def test_an_unknown_device(device):
    with pytest.raises(ValueError, match=r"^unknown device .*A100, H100, H200"):
        estimate(jnp.sin, X, device=device)
