"""A tracked file of fingerprints, with a line for each call: `name: fingerprint fingerprint`."""

import fcntl
import hashlib
from pathlib import Path

VERIFIED = Path(__file__).with_name("verified.txt")
COMPILED = Path(__file__).with_name("compiled.txt")


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


def read(path):
    lines = (line.rpartition(": ") for line in path.read_text().splitlines())
    return {name: words.split() for name, _, words in lines}


def known(path):
    """Under any name, so that a call can be renamed."""
    return {word for words in read(path).values() for word in words}


def update(path, entries, keep=lambda name: True):
    """Replaces the entries' lines. Several processes may do so at once."""
    with path.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        entries = {name: x for name, x in read(path).items() if keep(name)} | entries
        file.writelines(f"{name}: {' '.join(words)}\n" for name, words in sorted(entries.items()))
        file.truncate()
