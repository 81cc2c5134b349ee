"""Tells a user how to install an optional dependency.

A command names the dependency itself. One that named an extra would, wherever q7x2 is imported but
not installed, send pip to look for q7x2 on PyPI, where it is not published.
"""

from collections.abc import Iterator
from contextlib import contextmanager

# By the name of the top-level module.
REQUIREMENTS = {
    "cuda": "cuda-bindings",
    "flax": "flax>=0.12.8",
    "jax_plugins": "jax[cuda13]>=0.10.2",
    "matplotlib": "matplotlib>=3.9",
    "torch": "torch>=2.11",
    "transformers": "transformers>=5.17",
    "triton": "triton>=3.6",
}


def command(module: str) -> str:
    return f'pip install "{REQUIREMENTS[module]}"'


@contextmanager
def needs(module: str, feature: str) -> Iterator[None]:
    """Adds the install command to a failed import of `module`, or of a part that it lacks."""
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != module:
            raise
        raise type(error)(
            f"{feature} needs {REQUIREMENTS[module]}. Install it with: {command(module)}",
            name=error.name,
        ) from error
