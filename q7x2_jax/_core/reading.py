"""Reads users' grids, configs and profiles within a size limit. Each error names the file."""

import json
import reprlib
from pathlib import Path
from typing import Any

LARGEST_FILE = 8 * 2**20

# All that we read is ASCII. Notes in a legacy code page pass through as bytes.
_ON_ERROR = "surrogateescape"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_text(path: Path, limit: int = LARGEST_FILE) -> tuple[str, str]:
    """A file's text, and the encoding with which `encode` gives its bytes back."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB")
    if data.startswith(_WORKBOOKS):
        raise ValueError(f"{path} is a workbook or an archive, not text. Save it as CSV or JSON")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding, _ON_ERROR)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not whole {encoding.upper()} text: {error.reason}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not text: it holds NUL bytes. Save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text, encoding


def read_json(path: Path, limit: int = LARGEST_FILE) -> dict[str, Any]:
    """The object in a JSON file. A key may be repeated only with the same value."""
    text, _ = read_text(path, limit)
    try:
        values = json.loads(text, object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except KeyError as error:
        key = reprlib.repr(error.args[0])
        raise ValueError(f"{path} gives {key} twice, with different values") from None
    except (RecursionError, ValueError):
        raise ValueError(f"{path} is nested too deeply, or has an endless number") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object, got {reprlib.repr(values)}")
    return values


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    for key, value in pairs:
        if value is not values[key] and value != values[key]:  # A NaN differs from itself.
            raise KeyError(key)
    return values


def encode(text: str, encoding: str) -> bytes:
    return text.encode(encoding, _ON_ERROR)


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
