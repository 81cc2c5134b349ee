"""Reads and writes device profiles. `docs/cost.md` describes the format."""

import os
import unicodedata
from collections.abc import Mapping
from dataclasses import asdict, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from q7x2_jax._core.cost.profile import LARGEST_SHARES, Efficiency, Profile
from q7x2_jax._core.declaration import DECLARATIONS
from q7x2_jax._core.reading import read_json

FORMAT = 1
_DEVICES = Path(__file__).with_name("devices")
_LARGEST_FILE = 4 << 20
_UNITS = ("bfloat16", "float32", "float16", "tf32", "float64", "float8", "int8")
_REQUIRED = ("format", "name", "launch_us", "memory_gb_per_s", "tflops")
_OPTIONAL = ("source", "kinds", "kinds_from", "calibration")
_UNSAFE_TO_PRINT = ("Cc", "Cs", "Zl", "Zp")  # Control codes, undecodable bytes and line breaks.
# Within these, no time overflows.
_SMALLEST, _LARGEST = 1e-12, 1e12


def built_in() -> dict[str, Path]:
    return {path.stem.upper(): path for path in sorted(_DEVICES.glob("*.json"))}


def load(device: str | os.PathLike[str]) -> Profile:
    """The profile of a built-in device, or the one in a file."""
    if not isinstance(device, str | os.PathLike):
        raise TypeError(f"device must be a name or a path, got {type(device).__name__}")
    known = built_in()
    path = known.get(device.upper(), device) if isinstance(device, str) else device
    if not os.path.isfile(path):
        raise ValueError(
            f"unknown device {os.fspath(device)!r}: give one of {', '.join(known)}, or the path of "
            "a profile file"
        )
    try:
        data = read_json(Path(path), _LARGEST_FILE)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    try:
        return parse(data)
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)} is no valid device profile: {error}") from None


def parse(data: dict[str, Any]) -> Profile:
    version = data.get("format", FORMAT)
    if version != FORMAT or isinstance(version, bool):
        raise ValueError(f"its format is {version!r:.40}, and this release reads format {FORMAT}")
    _check_keys("the file", data, _REQUIRED, _OPTIONAL)
    _check_keys("tflops", data["tflops"], _UNITS[:2], _UNITS[2:])
    launch_us, kinds = _number("launch_us", data["launch_us"]), data.get("kinds", {})
    _check_keys("kinds", kinds, (), None)
    profile = Profile(
        name=_text("name", data["name"]),
        source=_text("source", data.get("source", "no source given")),
        launch_us=launch_us,
        memory_gb_per_s=_number("memory_gb_per_s", data["memory_gb_per_s"]),
        tflops={unit: _number(f"tflops.{unit}", x) for unit, x in data["tflops"].items()},
        kinds={kind: _efficiency(kind, x, launch_us) for kind, x in kinds.items()},
    )
    return _with_kinds_of(data["kinds_from"], profile) if "kinds_from" in data else profile


def _with_kinds_of(name: Any, profile: Profile) -> Profile:
    if _text("kinds_from", name).upper() not in built_in():
        raise ValueError(f"kinds_from must be one of {', '.join(built_in())}, got {name!r:.40}")
    if not (lent := load(name).kinds):
        return profile
    source = f"{profile.source}; efficiencies from the {name.upper()} profile"
    return replace(profile, source=source, kinds={**lent, **profile.kinds})


def _kinds() -> list[str]:
    variants = {name: x.cost_variants for name, x in DECLARATIONS.items()} | {"attention": ()}
    return ["elementwise", "matmul", "convolution"] + [
        name + direction + variant
        for name, own in variants.items()
        for direction in ("", "_backward")
        for variant in ("", *(f"/{x}" for x in own))
    ]


def _efficiency(kind: str, data: Any, launch_us: float) -> Efficiency:
    where = f"kinds[{kind!r:.60}]"
    # A kind that is like none of these may be a later release's.
    if kind not in _kinds() and (near := get_close_matches(kind[:80].lower(), _kinds(), 1, 0.8)):
        raise ValueError(f"{where} names no kind of op. Did you mean {near[0]!r}?")
    _check_keys(where, data, (), Efficiency._fields)
    given = {name: _number(f"{where}.{name}", x) for name, x in data.items()}
    for name, largest in LARGEST_SHARES.items():
        if given.get(name, 1) > largest:
            raise ValueError(
                f"{where}.{name} is a share of the peak, such as 0.7, and must be at most "
                f"{largest}, got {given[name]:g}"
            )
    return Efficiency(launch_us)._replace(**given)


def _check_keys(
    where: str, data: Any, required: tuple[str, ...], optional: tuple[str, ...] | None
) -> None:
    if not isinstance(data, dict):
        raise ValueError(f"{where} must be a JSON object, got {data!r:.40}")
    for key in data:
        if optional is not None and key not in required + optional:
            allowed = ", ".join(required + optional)
            raise ValueError(f"{where} has the key {key!r:.40}, which is none of {allowed}")
    for key in required:
        if key not in data:
            raise ValueError(f"{where} lacks the key {key!r}")


def _number(name: str, value: Any) -> float:
    least = 0 if name.endswith("_us") else _SMALLEST
    if type(value) not in (int, float) or not least <= value <= _LARGEST:
        raise ValueError(f"{name} must be a number from {least} to {_LARGEST:g}, got {value!r:.40}")
    return float(value)


def _text(name: str, value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise ValueError(f"{name} must be a line of text, got {value!r:.40}")
    if bad := [x for x in value if unicodedata.category(x) in _UNSAFE_TO_PRINT]:
        raise ValueError(f"{name} must be a line of text in UTF-8, and holds {bad[0]!r}")
    return value


def as_json(profile: Profile, calibration: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {kind: own._asdict() for kind, own in profile.kinds.items()}
    return {"format": FORMAT, **asdict(profile), "kinds": kinds, "calibration": calibration}
