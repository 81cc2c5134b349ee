"""A report's table, plot and trace."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from q7x2_jax.cost import Event, Report

EVENTS = (
    Event("a<b", 1, 0.0, 3.0, 10**9, 10**6),
    Event("matmul", 2, 0.0, 5.0, 2 * 10**9, 10**6),
    Event("matmul", 0, 5.0, 2.0, 10**9, 10**6),
)
REPORT = Report(EVENTS, "card", "a datasheet", unknown=("a<b",))
ROWS = [
    ["matmul", "2", "7.0", "70.0%", "3.00", "2.00"],
    ["a<b", "1", "3.0", "30.0%", "1.00", "1.00"],
]


def test_table():
    lines = REPORT.table().splitlines()
    assert [line.split() for line in lines[2:4]] == ROWS
    assert len({len(line) for line in lines[:6]}) == 1
    assert lines[-3:] == [
        "Total: 7.0 µs on card, over 3 streams.",
        "Profile: a datasheet.",
        "Unknown ops, charged only their bytes: a<b.",
    ]
    assert "0.0 µs" in Report((), "card", "a datasheet").table()


def test_jupyter_shows_the_same_rows():
    page = ElementTree.fromstring(f"<div>{REPORT._repr_html_().replace('<br>', ' ')}</div>")
    assert [[cell.text for cell in row] for row in page.find("table/tbody")] == ROWS


def test_plot():
    pytest.importorskip("matplotlib")
    (axes,) = REPORT.plot().axes
    bars = [path.get_extents() for group in axes.collections for path in group.get_paths()]
    rows = [label.get_text() for label in axes.get_yticklabels()]
    found = sorted((rows[round(bar.intervaly.mean())], bar.x0, bar.x1) for bar in bars)
    assert found == [("stream 0", 5, 7), ("stream 1", 0, 3), ("stream 2", 0, 5)]
    assert not Report((), "card", "a datasheet").plot().legends


def test_plot_says_how_to_get_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match='pip install "matplotlib>='):
        REPORT.plot()


def test_chrome_trace_has_a_track_for_each_stream(tmp_path):
    REPORT.to_chrome_trace(path := tmp_path / "trace.json")
    entries = json.loads(path.read_text())["traceEvents"]
    tracks = {x["tid"]: x["args"]["name"] for x in entries if x["name"] == "thread_name"}
    spans = [(x["name"], tracks[x["tid"]], x["ts"], x["dur"]) for x in entries if x["ph"] == "X"]
    assert spans == [(x.name, f"stream {x.stream}", x.start_us, x.duration_us) for x in EVENTS]


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "trace.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*trace\.json"):
        REPORT.to_chrome_trace(path)
    assert [(x, x.read_text()) for x in tmp_path.iterdir()] == [(path, "old")]


def test_importing_needs_no_extra():
    code = "import sys, q7x2_jax; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jax" in loaded
    assert not {"matplotlib", "rich", "flax", "torch"} & set(loaded)
