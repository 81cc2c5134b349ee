"""Images as a matrix with a row for each patch, of which kernels read and write tiles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.tiles import Span, div, iota, load, store
from pallas_kernels.runtime.launch import Index, Ref


@dataclass(frozen=True)
class Patches:
    """One image's sizes and a patch's, channels first. Kernels see images as `lines`."""

    image: tuple[int, ...]
    patch: tuple[int, ...]

    @classmethod
    def of(cls, image: Sequence[int], patch: Sequence[int]) -> "Patches":
        """Merges each axis that a patch spans whole into the one before, to make longer runs."""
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

    def load(self, ref: Ref, rows: Span, columns: Span, *, in_order: bool = False) -> Array:
        """A tile, with 0 for what does not exist. Unless `in_order`, it may be read transposed."""
        return self.load_along(ref, rows, [columns], in_order=in_order)[0]

    def load_along(
        self, ref: Ref, rows: Span, columns: Sequence[Span], *, in_order: bool = False
    ) -> list[Array]:
        """Tiles of one size from the same rows."""
        across = self._is_narrow and not in_order
        tiles = [
            load(ref, line, place, where=mask)
            for line, place, mask in self._locate(rows, columns, across=across)
        ]
        if not across:
            return tiles
        by_run = (tile.reshape(-1, rows.size, self.run) for tile in tiles)
        return [tile.transpose(1, 0, 2).reshape(rows.size, -1) for tile in by_run]

    def store(self, ref: Ref, rows: Span, columns: Span, *, value: Array) -> None:
        ((line, place, mask),) = self._locate(rows, [columns], across=False)
        store(ref, line, place, value=value, where=mask)

    @property
    def _is_narrow(self) -> bool:
        """Whether threads that lay along a patch would each read another cache line."""
        return self.patch[-1] <= 4 and self.patch[-1] == self.run and self.grid[-1] > 1

    def _locate(
        self, rows: Span, columns: Sequence[Span], *, across: bool
    ) -> Iterator[tuple[Array, Array, Array | None]]:
        """For each tile, its elements' lines, their places in those, and whether they exist.

        Threads lie along a tile's last axis. With `across`, that goes over one run of each row.
        Counting in runs lets Triton prove that it may move each with one instruction.
        """
        if across:
            shape = columns[0].size // self.run, rows.size * self.run
            run, (row, within) = iota(shape, 0), _divide(iota(shape, 1), self.run)
        else:
            shape = rows.size, columns[0].size
            row, (run, within) = iota(shape, 0), _divide(iota(shape, 1), self.run)
        row_exists = None if rows.count is None else row < rows.count
        first_line, first_run = self._corner(rows.start + row)
        for span in columns:
            mask = row_exists
            if span.count is not None:
                inside = run < div(span.count, self.run)
                mask = inside if mask is None else mask & inside
            line, place = self._offset(div(span.start, self.run) + run)
            yield first_line + line, (first_run + place) * self.run + within, mask

    def _corner(self, row: Array) -> tuple[Array, Array]:
        """The line and the run in it where a patch starts."""
        row, across = _divide(row, self.grid[-1])
        line, stride = jnp.zeros_like(row), 1
        for axis in reversed(range(len(self.image) - 1)):
            row, number = _divide(row, self.grid[axis])
            line += number * (self.patch[axis] * stride)
            stride *= self.image[axis]
        return line + row * stride, across * (self.patch[-1] // self.run)

    def _offset(self, run: Array) -> tuple[Index, Array]:
        """How many lines and runs past its corner a patch's run lies."""
        if len(self.image) == 1:
            return 0, run
        patch_line, across = _divide(run, self.patch[-1] // self.run)
        line, stride = patch_line, 1
        for axis in reversed(range(1, len(self.image) - 1)):  # Skip the lines of other patches.
            patch_line = div(patch_line, self.patch[axis])
            line += patch_line * ((self.image[axis] - self.patch[axis]) * stride)
            stride *= self.image[axis]
        return line, across


def _divide(index: Array, size: int) -> tuple[Array, Array]:
    if size == 1:
        return index, jnp.zeros_like(index)
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))
