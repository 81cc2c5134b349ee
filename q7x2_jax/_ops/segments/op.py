"""Offsets of packed sequences, from segment ids."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from q7x2_jax._core.checks import Sizes, Spec, check_count, host_values
from q7x2_jax._core.declaration import declare


def _results(sizes: Sizes, call: Any) -> Spec:
    check_count("max_segments", call.max_segments, least=0)
    ids = call.segment_ids
    # An eager call waits for a GPU, since an error is more helpful than NaN. With room for a
    # sequence at every token, there is nothing to check.
    may_overflow = isinstance(ids, np.ndarray | jax.Array) and call.max_segments < sizes["T"]
    if may_overflow and (values := host_values(ids, wait=True)) is not None:
        most = _bounds(np, values).sum(axis=1).max(initial=0) - 1
        if most > call.max_segments:
            raise ValueError(
                f"segment_ids has a row of {most} sequences, and max_segments is "
                f"{call.max_segments}"
            )
    return Spec((sizes["B"], int(call.max_segments) + 1), jnp.int32)


@declare(_results, {}, token_axes=1, has_kernels=False)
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
        # JAX has no explicit sharding rule for the scatter.
        by_rows = jax.NamedSharding(own.mesh, jax.P(own.spec[0]))
        with jax.sharding.use_abstract_mesh(own.mesh):
            return jax.jit(
                jax.sharding.auto_axes(find, axes=own.mesh.explicit_axes, out_sharding=by_rows)
            )(segment_ids)
    return find(segment_ids)


def _offsets(segment_ids: Any, max_segments: int) -> Array:
    def of_row(bounds: Array) -> Array:
        positions = jnp.arange(len(bounds), dtype=jnp.int32)
        numbers = jnp.cumsum(bounds, dtype=jnp.int32) - 1
        ends = jnp.full(max_segments + 1, jnp.where(bounds, positions, 0).max())
        offsets = ends.at[jnp.where(bounds, numbers, len(ends))].set(positions, mode="drop")
        return jnp.where(numbers[-1] <= max_segments, offsets, -1)

    xp = np if isinstance(segment_ids, np.ndarray) else jnp  # JAX would cut 64-bit ids short.
    return jax.vmap(of_row)(_bounds(xp, segment_ids))


def _bounds(xp: Any, ids: Any) -> Any:
    """`[B, T + 1]` flags for the places at which a sequence starts or ends."""
    padded = xp.pad(ids, ((0, 0), (1, 1)))
    return padded[:, 1:] != padded[:, :-1]
