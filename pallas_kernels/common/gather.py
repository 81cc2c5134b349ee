"""Masked loads and stores of rows that an array of indices picks."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.tiles import Span, iota, load, store
from pallas_kernels.runtime.launch import Ref


def gather(ref: Ref, rows: Array, columns: Span | None = None, *, where: Array) -> Array:
    """`ref[rows, columns]`, with 0 for the rows where `where` is false, which are not read."""
    index, mask = ((rows,), where) if columns is None else _locate(rows, columns, where)
    return load(ref, *index, where=mask)


def gather_float(ref: Ref, rows: Array, columns: Span, *, where: Array) -> Array:
    return gather(ref, rows, columns, where=where).astype(jnp.float32)


def scatter(ref: Ref, rows: Array, columns: Span, *, value: Array, where: Array) -> None:
    """Writes the rows where `where` is true, in the ref's dtype. No index may repeat."""
    index, mask = _locate(rows, columns, where)
    store(ref, *index, value=value, where=mask)


def _locate(rows: Array, columns: Span, where: Array) -> tuple[tuple[Array, ...], Array]:
    shape = len(rows), columns.size
    across, mask = iota(shape, 1), jnp.broadcast_to(where[:, None], shape)
    if columns.count is not None:
        mask &= across < columns.count
    return (jnp.broadcast_to(rows[:, None], shape), columns.start + across), mask
