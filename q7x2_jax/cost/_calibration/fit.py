"""Finds the efficiencies that explain a device's measurements."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares  # type: ignore[import-untyped]

from q7x2_jax._core.cost import profile_file as _profile_file
from q7x2_jax._core.cost.jaxpr import trace
from q7x2_jax._core.cost.profile import LARGEST_SHARES, Efficiency, Profile
from q7x2_jax._core.cost.schedule import kernels
from q7x2_jax._core.cost.work import Work
from q7x2_jax.cost._calibration.cases import Case

# How firmly a parameter is held near that of the nearest kind, against 1 for a measurement. This
# settles what a few shapes leave open: an op that is slower than its bytes is bound by arithmetic.
_PULL = {"launch_us": 0.03, "arithmetic": 0.01, "memory": 0.05, "step_us": 0.02}
_LIGHT_PULL = _PULL | {"arithmetic": 0.1, "memory": 0.02}  # Unless it does little arithmetic.
_FIRST_STEP_US = 0.5


class Sample(NamedTuple):
    works: Sequence[Work]
    measured_us: float

    @property
    def subject(self) -> Work:
        """The op that the case is about. The others only prepare its inputs."""
        return next((x for x in self.works[::-1] if x.kind != "elementwise"), self.works[-1])

    def estimated_us(self, profile: Profile) -> float:
        return sum(map(profile.microseconds, self.works))


def works_of(case: Case) -> list[Work]:
    fn, shapes = case.build()
    tasks = kernels(trace(fn, (), shapes, _profile_file.load("H100")))
    return [task.work for task in tasks if task.work is not None]


def fit(samples: Sequence[Sample], device_kind: str, source: str) -> Profile:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.subject.kind].append(sample)
    if missing := {"elementwise", "matmul"} - groups.keys():
        raise ValueError(f"no {min(missing)} op was measured, and all others are fitted from it")
    profile = replace(_peaks(samples, device_kind), source=source, kinds={})
    # A kind comes after those that it falls back on.
    for kind in sorted(groups, key=lambda x: (x not in ("elementwise", "matmul"), "/" in x, x)):
        profile = _with(profile, kind, _fit_kind(groups[kind], profile))
    return replace(profile, launch_us=profile.kinds["elementwise"].launch_us)


def _peaks(samples: Sequence[Sample], device_kind: str) -> Profile:
    """A built-in device's peak rates, or else the best that were measured."""
    for name in _profile_file.built_in():
        if re.search(rf"\b{name}\b", device_kind):
            return _profile_file.load(name)
    tflops: dict[str, float] = {}
    for sample in samples:
        if (work := sample.subject).kind == "matmul":
            rate = work.flops / sample.measured_us / 1e6
            tflops[work.unit] = max(tflops.get(work.unit, 0), rate)
    if missing := {"bfloat16", "float32"} - tflops.keys():
        raise ValueError(f"no {min(missing)} matmul was measured, so its rate is unknown")
    copies = [x for x in samples if x.subject.kind == "elementwise"]
    largest = max(copies, key=lambda x: x.subject.bytes)  # Smaller ones are served by a cache.
    bandwidth = largest.subject.bytes / largest.measured_us / 1e3
    return Profile(device_kind, "", min(x.measured_us for x in copies), bandwidth, tflops)


def _with(profile: Profile, kind: str, efficiency: Efficiency) -> Profile:
    return replace(profile, kinds={**profile.kinds, kind: efficiency})


def _fit_kind(samples: Sequence[Sample], profile: Profile) -> Efficiency:
    """Minimises the squared logs of the ratios of estimate to measurement."""
    work = samples[0].subject
    prior, free = profile.efficiency(work), ["launch_us", "memory"]
    if work.steps:
        prior = prior._replace(step_us=prior.step_us or _FIRST_STEP_US)
        free.append("step_us")
    free.append("arithmetic")
    centre = np.log([getattr(prior, name) for name in free])
    is_light = work.unit == "float32" and not work.steps
    pull = np.array([(_LIGHT_PULL if is_light else _PULL)[name] for name in free])

    def efficiency(logs: np.ndarray) -> Efficiency:
        values = zip(free, np.exp(logs).tolist(), strict=True)
        return prior._replace(**{name: min(x, LARGEST_SHARES.get(name, x)) for name, x in values})

    def residuals(logs: np.ndarray) -> np.ndarray:
        trial = _with(profile, work.kind, efficiency(logs))
        ratios = [sample.estimated_us(trial) / sample.measured_us for sample in samples]
        return np.concatenate([np.log(ratios), pull * (logs - centre)])

    # Only the larger of arithmetic and memory has a slope, so start from either side.
    starts = [centre - shift * (np.array(free) == "arithmetic") for shift in (0, 1.5, 3, 5)]
    bounds = centre - 12, centre + 12
    best = min((least_squares(residuals, x, bounds=bounds) for x in starts), key=lambda x: x.cost)
    return Efficiency(*(float(f"{x:.4g}") for x in efficiency(best.x)))
