"""Reads users' files within a size limit, and replaces them in one step."""

import codecs
import os
from pathlib import Path

from q7x2_jax._atomic import replace_file

LARGEST_FILE = 8 * 2**20

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_text(path: Path) -> tuple[str, str]:
    """A file's text, and the encoding with which `encode` gives its bytes back."""
    with path.open("rb") as file:
        data = file.read(LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise ValueError(f"{path} is larger than the limit of {LARGEST_FILE >> 20} MiB")
    if data.startswith(_WORKBOOKS):
        raise ValueError(f"{path} is a workbook or an archive, not text. Save a grid as CSV")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding, _on_error(encoding))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not whole {encoding.upper()} text: {error.reason}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not text: it holds NUL bytes. Save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text, encoding


def encode(text: str, encoding: str) -> bytes:
    return text.encode(encoding, _on_error(encoding))


def _on_error(encoding: str) -> str:
    # All that we read is ASCII. Notes in a legacy code page pass through as bytes.
    return "surrogateescape" if encoding.startswith("utf-8") else "strict"


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def check_writable(path: Path) -> None:
    target = Path(os.path.realpath(path))
    if path.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
    # Renaming over a read-only file would succeed.
    for place in (target, target.parent):
        if place.exists() and not os.access(place, os.W_OK):
            raise ValueError(f"cannot write {path}: {place} is read-only")


def write_atomically(path: Path, data: bytes) -> None:
    check_writable(path)
    replace_file(path, data)
