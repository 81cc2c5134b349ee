import contextlib
import csv
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

from q7x2_jax._command import measure
from q7x2_jax.shapes._grid_file import GridFile

MEDIAN = "Profiling Median Duration(us)"


def write(*rows):
    """A grid of (op, inputs, outputs, parameters, types), with a column of the user's."""
    with open("grid.csv", "w", newline="") as file:
        header = "Note", "Op", "Input Shapes", "Output Shapes", "Parameters", "Input Data Types"
        csv.writer(file).writerows([header, *([f"note {n}", *row] for n, row in enumerate(rows))])


def write_norms(count):
    write(*[("gated_rmsnorm", f"{n},8;{n},8", f"{n},8") for n in range(1, count + 1)])


def column(name, path="grid.csv"):
    with open(path, newline="") as file:
        return [row.get(name, "") for row in csv.DictReader(file)]


class Timer:
    """Stands in for the device: a row of n tokens takes n µs, unless it has a mishap."""

    def __init__(self):
        self.calls, self.mishaps = [], {}

    def __call__(self, case, repeats):
        tokens = case.input_shapes[0][0]
        self.calls.append(tokens)
        if mishap := self.mishaps.pop(tokens, None):
            if isinstance(mishap, BaseException):
                raise mishap
            mishap()
        return [float(tokens)] * repeats


@pytest.fixture
def timer(monkeypatch):
    monkeypatch.setattr(measure, "measure", Timer())
    return measure.measure


def test_rows_are_measured_and_those_that_fail_are_marked(q7x2):
    huge = "1000000000,16,128"
    write(
        ("gated_rmsnorm", f"{huge};{huge}", huge),
        ("", "2,64;8", "2,32;2,16;2,16", "head_dim=16"),
        ("causal_conv1d", "1,2,8;9,4", "1,2,8"),
        ("causal_conv1d", "1,2,8;8,4", "1,2,9"),
        ("matmul", "2,2", "2,2"),
        ("", "2,8;2,8;8", "2,8"),
        ("", "2,64;12", "2,32;2,16;2,16"),
        ("gated_rmsnorm", "2,8;2,8", "2,8", "heads=2"),
        ("gated_rmsnorm", "2,8;2,8", "2,8", "", "DT_INT8;DT_INT8"),
        ("gated_rmsnorm", "0,8;0,8", "0,8"),
        ("gated_rmsnorm", "2,8;2,8", "2,8", "", "DT_FLOAT16;DT_FLOAT"),
    )
    result = q7x2("profile grid.csv --repeats 2")
    reasons = [
        *("out of memory", "", "weight must have", "output shapes 1,2,8", "got 'matmul'"),
        *("Is --op right?", "whole heads of 12", "no parameter heads", "got DT_INT8", "empty", ""),
    ]
    rows = zip(reasons, *map(column, ("OP State", MEDIAN, "Accelerator Core")), strict=True)
    for reason, state, median, device in rows:
        if reason:
            assert (state[:8], reason in state, median) == ("failed: ", True, ""), state
        else:
            assert (state, float(median) > 0, device) == ("", True, jax.devices()[0].device_kind)
    assert column("Note") == [f"note {n}" for n in range(11)]
    assert result.exit_code == 1
    assert "[2/11] row 3: split_qkv_rmsnorm_rope 2,64;8: " in result.stderr
    assert "Measured 2 rows into grid.csv. 9 failed" in result.stderr


@pytest.mark.gpu
def test_every_op_is_timed_on_a_gpu(q7x2):
    shutil.copy(Path(__file__).parents[1] / "shapes/stored/grid-0.1.csv", "grid.csv")
    result = q7x2("profile grid.csv --redo --repeats 2")
    assert result.exit_code == 0, result.stderr
    assert set(column("Accelerator Core")) == {jax.devices()[0].device_kind}
    assert all(float(median) > 0 for median in column(MEDIAN))


def test_the_rule_gets_inputs_in_its_range(q7x2):
    write(("recurrent_gated_delta_rule", "1,9,1,256;1,9,1,256;1,9,1,8;1,9,1;1,9,1", "1,9,1,8"))
    _, make_arguments = measure.prepare(GridFile.read(Path("grid.csv")).cases[1])
    q, k, _, g, beta = (np.float32(x) for x in jax.jit(make_arguments)(measure.NOISE))
    assert (g < 0).all()
    assert ((beta > 0) & (beta * np.square(k).sum(-1) < 2)).all()
    assert (q != k).any()


@pytest.mark.parametrize("output", ["grid.csv", "out.csv"])
def test_an_interrupted_run_resumes(q7x2, timer, output):
    write_norms(3)
    before = Path("grid.csv").read_bytes()
    timer.mishaps[2] = KeyboardInterrupt()
    assert q7x2(f"profile grid.csv -o {output}").exit_code == 130
    assert (column(MEDIAN, output), column("OP State", output)) == (["1.0000", "", ""], [""] * 3)
    assert q7x2(f"profile grid.csv -o {output}").exit_code == 0
    assert column(MEDIAN, output) == ["1.0000", "2.0000", "3.0000"]
    assert timer.calls == [1, 2, 2, 3]
    assert (Path("grid.csv").read_bytes() == before) == (output == "out.csv")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_even_if_a_library_drops_its_exception(q7x2, timer, number):
    def dropped():
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(number)

    write_norms(3)
    timer.mishaps[2] = dropped
    before = signal.signal(number, lambda *_: None)
    try:
        assert q7x2("profile grid.csv").exit_code == 130
    finally:
        signal.signal(number, before)
    assert (column(MEDIAN), column("OP State")) == (["1.0000", "2.0000", ""], [""] * 3)


def test_a_row_that_ended_the_process_is_tried_last(q7x2, timer):
    write_norms(3)
    left_behind = []
    timer.mishaps[2] = lambda: left_behind.append(Path("grid.csv").read_bytes())
    q7x2("profile grid.csv")
    Path("grid.csv").write_bytes(left_behind[0])
    assert column("OP State") == ["", "failed: the process ended during this row", ""]
    assert q7x2("profile grid.csv").exit_code == 0
    assert (timer.calls[3:], column("OP State")) == ([3, 2], [""] * 3)


def test_a_gpu_that_runs_out_of_memory(q7x2, timer):
    write_norms(2)
    timer.mishaps[1] = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Failed to allocate 8.0GiB")
    assert q7x2("profile grid.csv").exit_code == 1
    assert (column("OP State"), column(MEDIAN)) == (["failed: out of memory", ""], ["", "2.0000"])


def test_measured_rows_are_kept_unless_redone(q7x2, timer):
    write_norms(2)
    q7x2("profile grid.csv")
    assert "Keeping the durations of 2 rows" in q7x2("profile grid.csv").stderr
    assert timer.calls == [1, 2]
    q7x2("profile grid.csv --redo")
    assert timer.calls == [1, 2, 1, 2]


def test_an_edit_during_the_run_is_not_overwritten(q7x2, timer):
    write_norms(2)
    timer.mishaps[1] = lambda: Path("grid.csv").write_text("saved by a spreadsheet")
    result = q7x2("profile grid.csv")
    assert (result.exit_code, Path("grid.csv").read_text()) == (2, "saved by a spreadsheet")
    assert "something else has changed grid.csv" in result.stderr


def test_another_grid_is_not_overwritten(q7x2, timer):
    write_norms(1)
    q7x2("profile grid.csv -o out.csv")
    write_norms(2)
    assert "out.csv holds other rows than grid.csv" in q7x2("profile grid.csv -o out.csv").stderr
    assert column(MEDIAN, "out.csv") == ["1.0000"]


def test_a_grid_without_rows(q7x2):
    write()
    assert q7x2("profile grid.csv").stderr == "error: grid.csv has a header, but no rows\n"


def test_only_a_new_duration_replaces_an_old_one(q7x2, timer):
    write_norms(3)
    q7x2("profile grid.csv")
    before = column(MEDIAN)
    timer.mishaps = {1: ValueError("not this op's shapes"), 2: KeyboardInterrupt()}
    q7x2("profile grid.csv --redo")
    assert column(MEDIAN) == before == ["1.0000", "2.0000", "3.0000"]
    assert column("OP State") == ["failed: not this op's shapes", "", ""]
    q7x2("profile grid.csv")
    assert (timer.calls[-1], column("OP State")) == (1, [""] * 3)
