"""Checks the indices into a server's pool: their shapes, and their values if the host has them."""

from typing import Any

import numpy as np

from pallas_kernels.common.slots import SNAPSHOT_STEP
from pallas_kernels.common.slots import SlotIndices as SlotIndices
from q7x2_jax._core.checks import Sizes, dtype_of, host_values

NAMES = SlotIndices("state_indices", "start_indices", "snapshot_at", "snapshot_indices")


def by_name(indices: SlotIndices | None) -> dict[str, Any]:
    """Those that are given, as the ops' keywords."""
    return {name: x for name, x in zip(NAMES, indices or (), strict=False) if x is not None}


def check_no_pool(indices: SlotIndices) -> None:
    if given := list(by_name(indices)):
        raise ValueError(f"{given[0]} is for a pool, and needs state_indices too")


def check_layer_pool(indices: SlotIndices, cache: Any, axis_name: Any = None) -> None:
    if indices.state is None:
        check_no_pool(indices)
    elif cache is None:
        raise ValueError("state_indices needs a pool from init_cache as cache, got None")
    elif axis_name is not None:
        raise ValueError("state_indices and axis_name cannot both be given")


def check_pool_use(sizes: Sizes, indices: SlotIndices, offsets: Any, *, by_token: bool) -> None:
    """`sizes` has T, P and the sequences. `by_token` allows a slot for each token."""
    dtype_of(NAMES.state, indices.state)
    by_token = by_token and len(indices.state.shape) > 1
    sizes.integers(NAMES.state, indices.state, "sequences depth" if by_token else "sequences")
    for name, x in zip(NAMES[1:], indices[1:], strict=True):
        if x is not None:
            sizes.integers(name, x, "sequences")
    if (indices.snapshot_at is None) != (indices.snapshot is None):
        raise ValueError("snapshot_at and snapshot_indices must be given together")
    if by_token:
        _check_by_token(sizes, indices, offsets)

    values = SlotIndices(*map(host_values, indices))
    if values.state is not None:
        _check_values(values, sequence_lengths(sizes, offsets), sizes["P"])


def sequence_lengths(sizes: Sizes, offsets: Any) -> np.ndarray | None:
    """None if the host does not have the offsets."""
    if offsets is None:
        return np.full(sizes["sequences"], sizes["T"])
    values = host_values(offsets)
    return None if values is None else np.diff(values).reshape(-1)


def _check_by_token(sizes: Sizes, indices: SlotIndices, offsets: Any) -> None:
    if indices.start is None:
        raise ValueError("state_indices with a slot for each token need start_indices too")
    if indices.snapshot is not None:
        raise ValueError("state_indices with a slot for each token go with no snapshot_indices")
    longest = sizes["T"] if offsets is None else 0
    if (values := host_values(offsets)) is not None:
        longest = int(np.diff(values).max(initial=0))
    if sizes["depth"] < longest or sizes["depth"] == 0:
        raise ValueError(
            f"state_indices must have a column for each token of a sequence, got "
            f"{sizes['depth']} for {longest or 'any'} tokens"
        )


def _check_values(given: SlotIndices, lengths: np.ndarray | None, size: int) -> None:
    if given.state.ndim == 2 and lengths is None:
        return  # Which of the entries count is not known.
    state = given.state.astype(np.int64)
    if state.ndim == 2:
        is_real = np.ones(len(state), bool)
        writes = np.where(np.arange(state.shape[1]) < lengths[:, None], state, -1)  # type: ignore[index]
    else:
        is_real, writes = state >= 0, state[:, None]
    starts, snapshots = (
        np.full(len(state), -1) if x is None else np.where(is_real, x, -1)
        for x in (given.start, given.snapshot)
    )
    for name, x in ((NAMES.state, writes), (NAMES.start, starts), (NAMES.snapshot, snapshots)):
        if x.max(initial=-1) >= size:
            raise ValueError(f"{name} must be below the pool's size, P={size}, got {x.max()}")

    writes = np.column_stack([writes, snapshots])
    named, uses = np.unique(writes[writes >= 0], return_counts=True)
    if (uses > 1).any():
        names = NAMES.state + f" and {NAMES.snapshot}" * (given.snapshot is not None)
        raise ValueError(
            f"{names} must name each slot once, got slot {named[uses.argmax()]} "
            f"{uses.max()} times. Mark padding rows with -1."
        )
    is_overwritten = np.isin(starts, named) & (writes != starts[:, None]).all(axis=1)
    if is_overwritten.any():
        number = is_overwritten.argmax()
        raise ValueError(
            f"start_indices must not name a slot that another sequence writes, got slot "
            f"{starts[number]} for sequence {number}"
        )
    if (at := given.snapshot_at) is not None:
        is_bad = (at <= 0) | (at % SNAPSHOT_STEP != 0) | (lengths is not None and at > lengths)
        if (is_bad := is_bad & (snapshots >= 0)).any():
            raise ValueError(
                f"snapshot_at must be a positive multiple of {SNAPSHOT_STEP} within the sequence's "
                f"tokens, got {at[is_bad][0]} for sequence {is_bad.argmax()}"
            )
