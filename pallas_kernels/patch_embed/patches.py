"""Images as a matrix with a row for each patch, of which kernels read and write tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import compat
from pallas_kernels.launch import Ref
from pallas_kernels.tiles import Span, div, iota

_NOWHERE = 2**31 - 1


@dataclass(frozen=True)
class Patches:
    """One image's sizes and a patch's, channels first. Kernels see images as `lines`."""

    image: tuple[int, ...]
    patch: tuple[int, ...]

    @classmethod
    def of(cls, image: Sequence[int], patch: Sequence[int]) -> "Patches":
        """An axis that a patch spans joins the one before it, which makes for longer runs."""
        sizes, parts = [image[0]], [patch[0]]
        for size, part in zip(image[1:], patch[1:], strict=True):
            if part == size:
                sizes[-1], parts[-1] = sizes[-1] * size, parts[-1] * size
            else:
                sizes, parts = [*sizes, size], [*parts, part]
        return cls(tuple(sizes), tuple(parts))

    @classmethod
    def matrix(cls, depth: int) -> "Patches":
        return cls((depth,), (depth,))

    @property
    def depth(self) -> int:
        """K, the elements in a patch."""
        return math.prod(self.patch)

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(size // part for size, part in zip(self.image, self.patch, strict=True))

    @property
    def has_leftovers(self) -> bool:
        return math.prod(self.grid) * self.depth < math.prod(self.image)

    @property
    def run(self) -> int:
        """A row consists of runs of this many elements, each contiguous and aligned in memory."""
        return math.gcd(self.image[-1], self.patch[-1], 8)

    def lines(self, images: Array) -> Array:
        return images.reshape(-1, self.image[-1])

    def load(self, ref: Ref, rows: Span, columns: Span) -> Array:
        """A tile, with 0 for what does not exist."""
        if not self._is_narrow:
            view, mask = self._tile(ref, rows, columns)
            return compat.triton().load(view, mask=mask, other=None if mask is None else 0)
        # Threads lie along the last axis. Let that be a line of the image, across the patches.
        shape = columns.size // self.run, rows.size * self.run
        row, within = _divide(iota(shape, 1), self.run)
        line, place, mask = self._locate(rows, columns, row, iota(shape, 0), within)
        runs = compat.triton().load(
            ref.at[line, place], mask=mask, other=None if mask is None else 0
        )
        return runs.reshape(-1, rows.size, self.run).transpose(1, 0, 2).reshape(rows.size, -1)

    def store(self, ref: Ref, rows: Span, columns: Span, *, value: Array) -> None:
        view, mask = self._tile(ref, rows, columns, writing=True)
        compat.triton().store(view, value.astype(ref.dtype), mask=mask)

    @property
    def _is_narrow(self) -> bool:
        return self.patch[-1] <= 4 and self.patch[-1] == self.run and self.grid[-1] > 1

    def _tile(
        self, ref: Ref, rows: Span, columns: Span, *, writing: bool = False
    ) -> tuple[Ref, Array | None]:
        shape = rows.size, columns.size
        line, place, mask = self._locate(
            rows, columns, iota(shape, 0), *_divide(iota(shape, 1), self.run)
        )
        if writing and mask is not None:  # The interpreter writes a masked element's value back.
            line = jnp.where(mask, line, _NOWHERE)
        return ref.at[line, place], mask

    def _locate(
        self, rows: Span, columns: Span, row: Array, run: Array, within: Array
    ) -> tuple[Array, Array, Array | None]:
        """The line and the place in it of a tile's elements, and whether they exist.

        Counting in runs lets Triton prove that it may move each with one instruction.
        """
        mask = None if rows.count is None else row < rows.count
        if columns.count is not None:
            inside = run < div(columns.count, self.run)
            mask = inside if mask is None else mask & inside
        row, run = rows.start + row, div(columns.start, self.run) + run
        if len(self.image) == 1:
            return row, run * self.run + within, mask
        runs_across = self.patch[-1] // self.run
        (row, across), (run, offset) = _divide(row, self.grid[-1]), _divide(run, runs_across)
        place = (across * runs_across + offset) * self.run + within
        line, stride = jnp.zeros_like(row), 1
        for axis in reversed(range(len(self.image) - 1)):
            row, number = _divide(row, self.grid[axis])
            run, offset = _divide(run, self.patch[axis]) if axis else (run, run)
            line += (number * self.patch[axis] + offset) * stride
            stride *= self.image[axis]
        return line + row * stride, place, mask


def _divide(index: Array, size: int) -> tuple[Array, Array]:
    if size == 1:
        return index, jnp.zeros_like(index)
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))
