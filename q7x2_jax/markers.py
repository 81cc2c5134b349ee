"""Markers that tell an estimate about repeated regions and streams.

They change no value and no gradient, and leave nothing in a compiled program.

Example:
    >>> import jax.numpy as jnp, q7x2_jax
    >>> from q7x2_jax import markers
    >>> def model(x, w):
    ...     x = markers.mark_region_end(markers.mark_region_begin(x, 0) @ w, 0)
    ...     for _ in range(39):
    ...         x = markers.copy_region(x, 0)
    ...     return x
    >>> len(q7x2_jax.cost.estimate(model, jnp.ones((8, 8)), jnp.ones((8, 8))).events)
    40
"""

from collections.abc import Sequence

from jax import Array

from q7x2_jax._core import marker_primitives as primitives
from q7x2_jax._core.marker_primitives import check_id, check_stream

__all__ = ["copy_region", "mark_region_begin", "mark_region_end", "record", "wait_and_bind"]


def mark_region_begin(x: Array, id: int) -> Array:
    """Returns x, and starts region `id`, whose input it is. Regions cannot be nested.

    Args:
        x: The region's input. Go on with the result in its place.
        id: An int that no other region has.
    """
    return primitives.begin.bind(x, number=check_id("id", id), differentiated=False)


def mark_region_end(x: Array, id: int) -> Array:
    """Returns x, and ends region `id`, whose result it is."""
    return primitives.end.bind(x, number=check_id("id", id), differentiated=False)


def copy_region(x: Array, id: int) -> Array:
    """Returns x. An estimate charges the ops of region `id` again, with x as their input.

    The region must have ended. Under a gradient, an estimate refuses a copy.
    """
    return primitives.copy.bind(x, number=check_id("id", id), differentiated=False)


def wait_and_bind(x: Array, stream_id: int, deps: Sequence[Array]) -> Array:
    """Returns x. The next op that reads the result runs on `stream_id`, once `deps` are ready.

    Args:
        x: An input of that op.
        stream_id: 0 or more. Ops run on stream 0 unless they are bound.
        deps: Tokens from `record`.
    """
    if not isinstance(deps, list | tuple):
        raise TypeError(f"deps must be a list of tokens from record, got {type(deps).__name__}")
    return primitives.bind.bind(x, *deps, number=check_stream(stream_id))


def record(x: Array, stream_id: int) -> Array:
    """A token, which is ready when the op that made x on `stream_id` has finished."""
    return primitives.record.bind(x, number=check_stream(stream_id))
