"""Makes a device profile from measurements of this machine's GPU."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from q7x2_jax._core.cost import profile_file as _profile_file
from q7x2_jax._core.extras import command
from q7x2_jax._core.writing import check_writable, write_json
from q7x2_jax.cost._calibration.cases import Case, Purpose, cases
from q7x2_jax.cost._calibration.fit import Sample, fit, works_of
from q7x2_jax.cost._calibration.measure import measure


def calibrate(output: Path, *, progress: Callable[[str], None]) -> str:
    """Measures the GPU and writes its profile. Returns a summary with the held-out errors.

    The measurements go into the profile, and with each case's kernels into a file beside it.

    Args:
        output: The profile's file.
        progress: Is told of each step.
    """
    check_writable(output)
    check_writable(beside := output.with_name(f"{output.stem}.measurements.json"))
    if (backend := jax.default_backend()) != "gpu":
        raise ValueError(
            f"calibration needs an NVIDIA GPU, and JAX has only a {backend.upper()}. If there is "
            f"one, install JAX's CUDA support with: {command('jax_plugins')}"
        )
    device = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    measurements = device | measure(cases, progress)
    if not measurements["measured_us"]:
        reason = next(iter(measurements["failed"].values()))
        raise ValueError(f"kernels cannot be timed on this machine: {reason}")
    write_json(beside, {"calibration": measurements})
    progress("Fitting")
    return write_profile(output, measurements)


def write_profile(output: Path, measurements: Any) -> str:
    measured = measurements["measured_us"]
    samples = {x: Sample(works_of(x), measured[x.name]) for x in cases() if x.name in measured}
    fitted = [sample for case, sample in samples.items() if case.role is Purpose.FIT]
    source = f"calibrated on {measurements['device']} with JAX {measurements['jax']}"
    profile = fit(fitted, measurements["device"], source)
    kept = {key: value for key, value in measurements.items() if key != "kernels"}
    data = _profile_file.as_json(profile, kept)
    _profile_file.parse(data)
    write_json(output, data)
    times = {case: (x.measured_us, x.estimated_us(profile)) for case, x in samples.items()}
    return _summary(times, measurements["failed"]) + f"\nWrote {output}, {source}."


def _summary(times: Mapping[Case, tuple[float, float]], failed: Mapping[str, str]) -> str:
    width = max(len(case.name) for case in times)
    lines = [f"{'held-out case':{width}}  measured µs  estimated µs    error"]
    medians = []
    for role in Purpose:
        errors = []
        for case, (measured, estimated) in times.items():
            if case.role is role:
                errors.append(error := estimated / measured - 1)
                row = f"{case.name:{width}}  {measured:11.1f}  {estimated:12.1f}  {error:+7.1%}"
                lines += [row] * (role is not Purpose.FIT)
        label = "Fitted cases" if role is Purpose.FIT else f"Held out, {role.value}"
        medians.append(f"{label}: {_spread(errors)}.")
    return "\n".join([*lines, "", *(f"Failed: {x}: {why}" for x, why in failed.items()), *medians])


def _spread(errors: Sequence[float]) -> str:
    if not errors:
        return "none was measured"
    sizes = [abs(error) for error in errors]
    return f"median error {statistics.median(sizes):.1%}, largest {max(sizes):.1%}, of {len(sizes)}"
