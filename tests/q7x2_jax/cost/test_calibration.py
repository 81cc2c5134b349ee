"""Calibration, with a made-up card's times or a CPU's in place of a GPU's."""

import json
import os
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from q7x2_jax._core.cost import profile_file as _profile_file
from q7x2_jax._core.cost.profile import Efficiency
from q7x2_jax._timing import durations_us
from q7x2_jax.cost import _calibration
from q7x2_jax.cost._calibration.cases import Purpose, cases
from q7x2_jax.cost._calibration.fit import Sample, fit, works_of
from q7x2_jax.cost._calibration.measure import measure
from tests.support import HAS_GPU
from tests.support.calibration import GOOD_CASES, troubled_cases
from tests.support.refit import refit


@pytest.fixture(scope="module")
def works():
    return {x: works_of(x) for x in cases()}


@pytest.fixture(scope="module")
def times(works):
    """What a card would take on which every kind of op has efficiencies of its own."""
    kinds = {}
    for i, kind in enumerate(sorted({x.kind for each in works.values() for x in each})):
        slow = kind.startswith(("chunk", "recurrent"))
        arithmetic = (0.15 if slow else 0.6) + i % 3 / 20
        kinds[kind] = Efficiency(2 + i % 4 + 9 * slow, arithmetic, 0.6 + i % 4 / 10, 0.8)
    card = replace(_profile_file.load("H100"), kinds=kinds)
    return {case: sum(map(card.microseconds, each)) for case, each in works.items()}


def test_held_out_cases_use_only_kinds_that_are_fitted(works):
    fitted = {Sample(x, 1).subject.kind for case, x in works.items() if case.role is Purpose.FIT}
    assert {x.kind for each in works.values() for x in each} == fitted
    assert len({case.name for case in works}) == len(works)


@pytest.mark.parametrize("device", ["NVIDIA H100 80GB HBM3", "a card that is not built in"])
def test_the_fit_predicts_held_out_cases(works, times, device):
    samples = {case: Sample(works[case], us) for case, us in times.items()}
    profile = fit([x for case, x in samples.items() if case.role is Purpose.FIT], device, "")
    for case, sample in samples.items():
        assert sample.estimated_us(profile) == pytest.approx(sample.measured_us, rel=0.05), (
            case.name
        )


def test_a_refit_reports_held_out_cases_and_does_not_learn_from_them(tmp_path, times):
    names = "elementwise", "matmul", "gated_rmsnorm("
    measured = {
        case.name: us * (1 if case.role is Purpose.FIT else 2)
        for case, us in times.items()
        if case.name.startswith(names)
    }
    stored = {"device": "NVIDIA H100", "jax": "0", "measured_us": measured, "failed": {"x": "why"}}
    source, first, second = (tmp_path / name for name in "abc")
    source.write_text(json.dumps({"calibration": stored}))
    summary = refit(source, first)
    median = re.search(r"q7x2's ops: median error ([\d.]+)%", summary)[1]
    assert float(median) == pytest.approx(50, abs=1)
    assert "whole layers: none was measured" in summary
    assert "Failed: x: why" in summary
    refit(first, second)
    assert first.read_text() == second.read_text()
    assert _profile_file.load(first).source == "calibrated on NVIDIA H100 with JAX 0"


def test_a_case_that_fails_or_crashes_does_not_stop_the_others(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    steps = []
    found = measure(troubled_cases, steps.append)
    assert found["measured_us"].keys() == found["kernels"].keys() == set(GOOD_CASES)
    assert found["failed"]["bad"].startswith("TypeError")
    assert found["failed"]["fatal"] == "its process crashed"
    assert sum(step.startswith("Timing") for step in steps) == 2


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_without_a_gpu_nothing_is_written(tmp_path):
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        _calibration.calibrate(tmp_path / "card.json", progress=print)
    assert not list(tmp_path.iterdir())


def test_a_bad_path_is_refused_before_anything_is_measured(tmp_path):
    with pytest.raises(ValueError, match="cannot write"):
        _calibration.calibrate(tmp_path / "missing" / "card.json", progress=print)


def test_there_is_a_duration_for_each_call():
    x = jnp.ones(8)
    durations = durations_us(jax.jit(jnp.sin).lower(x).compile(), [x], 3)
    assert [us > 0 for us in durations] == [True] * 3
