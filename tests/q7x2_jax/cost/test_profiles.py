"""Device profiles, and their stored format."""

import json
import math
import os
import shutil

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from q7x2_jax import chunk_gated_delta_rule
from q7x2_jax._core.cost import profile_file as _profile_file
from q7x2_jax._core.cost.profile import Efficiency, Profile
from q7x2_jax._core.cost.work import Work
from q7x2_jax._core.writing import write_json
from q7x2_jax.cost import Report, estimate
from tests.support.devices import PLAIN, write_profile
from tests.support.strategies import damaged, examples, json_values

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
    "is empty": [""],
    "not valid JSON": ["{"],
    "is not text": [b"\xff\x00\xfe"],
    "nested too deeply, or has an endless number": ["[" * 100_000, "9" * 5000],
    "gives 'launch_us' twice": [changed()[:-1] + ', "launch_us": 3}'],
    "must hold a JSON object": ["[]"],
    "must be a JSON object": [changed(kinds=[]), changed(kinds={"a\nb": 1})],
    "reads format 1": [changed(format=2, more=1), changed(format=True)],
    "lacks the key 'format'": [changed(format=None)],
    "lacks the key 'float32'": [changed(tflops={"bfloat16": 1})],
    "has the key 'bandwidth'": [changed(bandwidth=1), changed(kinds={"x": {"bandwidth": 1}})],
    "memory_gb_per_s must be a number": [
        changed(memory_gb_per_s=x) for x in (0, -1, "8", True, float("nan"), float("inf"), 10**400)
    ],
    "name must be a line of text": [changed(name=3), changed(name="\x1b[2J")],
    "kinds_from must be one of": [changed(kinds_from="other.json")],
    "larger than the limit of 4 MiB": [" " * (5 << 20)],
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_line(tmp_path, message):
    path = tmp_path / "bad.json"
    for content in BAD_FILES[message]:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with pytest.raises(ValueError, match=f"bad.json.*{message}") as caught:
            estimate(jnp.sin, X, device=path)
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize("device", ["B300", "", ".", "a\0b"])
def test_an_unknown_device(device):
    with pytest.raises(ValueError, match=r"^unknown device .*A100, H100, H200"):
        estimate(jnp.sin, X, device=device)


def test_text_pasted_from_a_datasheet(tmp_path):
    source = "80\N{NO-BREAK SPACE}GB, 2\N{THIN SPACE}039 GB/s"
    assert _profile_file.load(write_profile(tmp_path, source=source)).source == source


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    (path := tmp_path / "trace.json").write_text("old")
    monkeypatch.setattr(os, "access", lambda place, _: place.name != path.name)  # Also for root.
    with pytest.raises(ValueError, match=r"trace\.json is read-only"):
        Report((), "card", "a datasheet").to_chrome_trace(path)
    assert path.read_text() == "old"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("devices") / "mine.json"


UNITS = ["float16", "tf32", "float64", "float8", "int8"]
shares = st.floats(1e-12, 2)
KEYS = [*json.loads(FORMAT_1), *Efficiency._fields, *UNITS, "kinds_from", "matmul", "H100"]
rates, times = st.floats(1e-12, 1e12), st.floats(0, 1e12)
names = st.text('aZ /µ"\\图', min_size=1, max_size=5)


@examples(30)
@given(
    profile=st.builds(
        Profile,
        name=names,
        source=names,
        launch_us=times,
        memory_gb_per_s=rates,
        tflops=st.fixed_dictionaries(
            {"bfloat16": rates, "float32": rates}, optional=dict.fromkeys(UNITS, rates)
        ),
        kinds=st.dictionaries(
            names, st.builds(Efficiency, times, shares, shares, times), max_size=2
        ),
    )
)
def test_a_profile_comes_back_as_it_was_written(path, profile):
    write_json(path, _profile_file.as_json(profile, {}))
    assert _profile_file.load(path) == profile


@st.composite
def with_another_value(draw):
    data = json.loads(FORMAT_1)
    place = draw(st.sampled_from([data, data["tflops"], data["kinds"], data["kinds"]["matmul"]]))
    place[draw(st.sampled_from([*place]) | st.sampled_from(KEYS))] = draw(json_values(KEYS))
    return json.dumps(data).encode()


@examples(100)
@given(data=with_another_value() | damaged(FORMAT_1.encode(), '{}[]":,.-e09 \n'))
def test_a_damaged_profile_gives_the_figures_that_it_holds_or_one_line(path, data):
    path.write_bytes(data)
    try:
        profile = _profile_file.load(path)
    except ValueError as error:
        assert "mine.json" in str(error)
        assert len(str(error).splitlines()) == 1
        return
    values = json.loads(data.decode("utf-8-sig", "replace"))
    for key in ("name", "launch_us", "memory_gb_per_s", "tflops"):
        assert getattr(profile, key) == values[key]
    for kind in ("another", *profile.kinds):
        for unit in ("bfloat16", "float32", "tf32x3", *UNITS):
            assert 0 < profile.microseconds(Work(kind, 2**80, 2**60, unit, 32)) < math.inf


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"matmull": {}}, r"names no kind of op\. Did you mean 'matmul'"),
        ({"matmul": {"arithmetic": 10}}, "is a share of the peak"),
        ({"matmul": {"memory": 80}}, "is a share of the peak"),
    ],
)
def test_a_mistyped_kind_or_share_is_refused(tmp_path, kinds, message):
    rates = {"memory_gb_per_s": 1, "tflops": {"bfloat16": 1, "float32": 1}}
    path = tmp_path / "card.json"
    path.write_text(json.dumps({"format": 1, "name": "x", "launch_us": 1, "kinds": kinds} | rates))
    with pytest.raises(ValueError, match=message):
        estimate(jnp.negative, jnp.ones(1), device=path)


def test_a_large_product_moves_its_bytes_below_the_peak():
    shapes = (jax.ShapeDtypeStruct((rows, 32768), jnp.bfloat16) for rows in (1, 32768))
    report = estimate(jnp.matmul, *shapes, device="H100")
    assert 2 * 32768**2 / report.total_us < 3.35e6
