"""Offsets of packed sequences, from segment ids."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from q7x2_jax._core.checks import Sizes, Spec, check_count
from q7x2_jax._core.declaration import Role, declare


def _results(sizes: Sizes, call: Any) -> Spec:
    check_count("max_segments", call.max_segments, least=0)
    ids = call.segment_ids
    # An eager call waits for a GPU, since an error is more helpful than NaN.
    is_concrete = isinstance(ids, jax.Array) and not isinstance(ids, jax.core.Tracer)
    if isinstance(ids, np.ndarray) or (is_concrete and ids.is_fully_addressable):
        most = _starts(np, np.asarray(ids))[0].sum(axis=1).max(initial=0)
        if most > call.max_segments:
            raise ValueError(
                f"segment_ids has a row of {most} sequences, and max_segments is "
                f"{call.max_segments}"
            )
    return Spec((sizes["B"], int(call.max_segments) + 1), jnp.int32)


@declare(_results, {Role.IDS: "segment_ids"}, token_axes=1, has_kernels=False)
def cu_seqlens_from_segment_ids(
    segment_ids: Int[Array, "B T"], max_segments: int
) -> Int[Array, "B max_segments+1"]:
    """The `cu_seqlens` of rows in which a sequence starts wherever the id changes.

    Args:
        segment_ids: Leading and trailing 0s are padding. 0s between other ids are a sequence.
        max_segments: N, which sets the result's shape. A row with fewer ends in empty sequences.
            One with more raises. If the ids are traced or are CUDA tensors, that row's offsets are
            −1 instead, for which every op gives NaN.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> q7x2_jax.cu_seqlens_from_segment_ids(jnp.array([[0, 7, 7, 3, 3, 3, 0]]), 3).tolist()
        [[1, 3, 6, 6]]
    """
    find = partial(_offsets, max_segments=max_segments)
    if (
        isinstance(segment_ids, jax.Array)
        and (own := jax.typeof(segment_ids).sharding).mesh.explicit_axes
    ):
        # JAX has no explicit sharding rule for the search.
        by_rows = jax.NamedSharding(own.mesh, jax.P(own.spec[0]))
        with jax.sharding.use_abstract_mesh(own.mesh):
            return jax.jit(
                jax.sharding.auto_axes(find, axes=own.mesh.explicit_axes, out_sharding=by_rows)
            )(segment_ids)
    return find(segment_ids)


def _offsets(segment_ids: Any, max_segments: int) -> Array:
    starts, end = _starts(np if isinstance(segment_ids, np.ndarray) else jnp, segment_ids)
    numbers = jnp.cumsum(starts, axis=1, dtype=jnp.int32)
    wanted = jnp.arange(1, max_segments + 2, dtype=jnp.int32)
    offsets = jax.vmap(jnp.searchsorted, (0, None))(numbers, wanted)
    fits = jnp.sum(starts, axis=1, keepdims=True) <= max_segments
    return jnp.where(fits, jnp.minimum(offsets, end), -1).astype(jnp.int32)


def _starts(xp: Any, ids: Any) -> tuple[Any, Any]:
    """Which tokens start a sequence, and where each row's last sequence ends."""
    positions = xp.arange(ids.shape[1])[None, :]
    end = xp.max(xp.where(ids != 0, positions + 1, 0), axis=1, keepdims=True, initial=0)
    previous = xp.pad(ids, ((0, 0), (1, 0)))[:, :-1]
    return (ids != previous) & (positions < end), end
