"""Tells a user how to install an optional dependency.

A command names the dependency itself. One that named an extra would, wherever q7x2 is imported but
not installed, send pip to look for q7x2 on PyPI, where it is not published.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

# By the name of the top-level module.
REQUIREMENTS = {
    "cuda": "cuda-bindings",
    "flax": "flax>=0.12.8",
    "huggingface_hub": "huggingface-hub>=1.5",
    "jax_plugins": "jax[cuda13]>=0.10.2",
    "matplotlib": "matplotlib>=3.9",
    "safetensors": "safetensors>=0.8",
    "torch": "torch>=2.11",
    "transformers": "transformers>=5.17",
    "triton": "triton>=3.6",
}
CONSTRAINTS = {"flax": ["jax<0.12.2"]}  # What a package needs of others, and does not say.


def command(module: str) -> str:
    wanted = REQUIREMENTS[module], *CONSTRAINTS.get(module, ())
    return "pip install " + " ".join(f'"{x}"' for x in wanted)


@contextmanager
def needs(module: str, feature: str) -> Iterator[None]:
    """Adds the install command to a failed import of `module`, or of a part that it lacks."""
    try:
        yield
    except ImportError as error:
        missing = (error.name or "").partition(".")[0]
        if missing == "jax" and module in CONSTRAINTS:
            raise ImportError(
                f"{feature} needs {module}, which does not import with JAX {jax.__version__}. "
                f"Install versions that fit with: {command(module)} --upgrade",
                name=error.name,
            ) from error
        if missing != module:
            raise
        raise type(error)(
            f"{feature} needs {REQUIREMENTS[module]}. Install it with: {command(module)}",
            name=error.name,
        ) from error
