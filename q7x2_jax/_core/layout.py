"""Which dimensions of a call's arrays can be cut across devices, and which mesh axes cut them."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from jax.sharding import PartitionSpec

Dims = tuple[str | None, ...]
"""A name for each dimension of an array, or None for one that a device needs whole."""

Cuts = Mapping[str, tuple[str, ...]]
"""The mesh axes that cut each named dimension."""

_GROUPED = "h"  # Value heads are a multiple of key heads, so equal cuts keep the groups whole.


@dataclass(frozen=True)
class Layout:
    """The dimensions that a pass can work on in parts. A result that lacks one is a sum over it.

    Attributes:
        operands: Each operand's dimensions.
        results: Each result's dimensions.
        shapes: Of the operands, and then of the results.
        sizes: Each name's smallest size.
    """

    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    shapes: tuple[tuple[int, ...], ...]
    sizes: Mapping[str, int]

    @classmethod
    def of(
        cls,
        operands: Sequence[Sequence[str]],
        results: Sequence[Sequence[str]],
        shapes: Sequence[tuple[int, ...]],
        separable: Collection[str],
    ) -> "Layout":
        """Takes each array's axes. One whose size differs between arrays is not sharded."""
        named = list(map(_spell_out, (*operands, *results), shapes))
        found: dict[str, set[int]] = {}
        for names, shape in zip(named, shapes, strict=True):
            for name, size in zip(names, shape, strict=True):
                if name.partition("#")[0] in separable:
                    found.setdefault(name, set()).add(size)
        sizes = {name: min(x) for name, x in found.items() if len(x) == 1 or name == _GROUPED}
        dims = tuple(tuple(name if name in sizes else None for name in names) for names in named)
        return cls(dims[: len(operands)], dims[len(operands) :], tuple(shapes), sizes)

    def cuts(self, specs: Iterable[PartitionSpec], mesh_shape: Mapping[str, int]) -> Cuts:
        """The arrays' shardings that the pass can keep. Where they differ, earlier arrays win."""
        cuts: dict[str, tuple[str, ...]] = {}
        for dims, spec in zip(self.operands + self.results, specs, strict=False):
            for name, axes in zip(dims, mesh_axes(spec), strict=False):
                if name is None or name in cuts or not axes:
                    continue
                is_free = set(axes).isdisjoint(axis for taken in cuts.values() for axis in taken)
                if is_free and self.sizes[name] % math.prod(mesh_shape[x] for x in axes) == 0:
                    cuts[name] = axes
        return cuts


def partition_spec(dims: Dims, cuts: Cuts) -> PartitionSpec:
    return PartitionSpec(*(None if name is None else cuts.get(name) for name in dims))


def mesh_axes(spec: PartitionSpec) -> list[tuple[str, ...]]:
    return [() if x is None else x if isinstance(x, tuple) else (x,) for x in spec.partitions]


def _spell_out(axes: Sequence[str], shape: Sequence[int]) -> list[str]:
    """A name for each dimension, where `...` stands for as many as are left."""
    at = axes.index("...") if "..." in axes else len(axes)
    before, after = axes[:at], axes[at + 1 :]
    between = [f"...#{i}" for i in range(len(shape) - len(before) - len(after))]
    return [*before, *between, *after][: len(shape)]
