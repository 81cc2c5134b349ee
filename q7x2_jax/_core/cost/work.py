"""What an op asks of a device, and the formulas for the ops that every framework has."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Work(NamedTuple):
    """One launch of an op.

    Attributes:
        kind: Names the efficiencies in a profile, which makes it part of that stored format.
        flops: Two for a multiply-add.
        bytes: Read from the device's memory and written to it.
        unit: What does the arithmetic: a key of a profile's `tflops`, or `"tf32x3"`.
        steps: Dependent steps, each of which takes its latency however wide the device is.
    """

    kind: str
    flops: int
    bytes: int
    unit: str = "float32"
    steps: int = 0


class Use(NamedTuple):
    """One pass of a q7x2 op, as its cost formula sees it.

    Attributes:
        arrays: The primitive's inputs by name, with None for one that is absent.
        cotangents: Of its outputs. Only a backward pass has any.
        results: Its outputs, or in a backward pass the gradients.
        options: The primitive's static options.
    """

    arrays: Mapping[str, Any]
    cotangents: Sequence[Any]
    results: Sequence[Any]
    options: Mapping[str, Any]

    @property
    def backward(self) -> bool:
        return bool(self.cotangents)

    def work(self, kind: str, flops: int, unread: int = 0, **rest: Any) -> Work:
        """Builds the `Work` from the forward pass's flops, tripled for a backward pass."""
        moved = nbytes(*self.arrays.values(), *self.cotangents, *self.results) - unread
        kind, slash, variant = kind.partition("/")
        kind += "_backward" * self.backward + slash + variant
        return Work(kind, flops * (3 if self.backward else 1), moved, **rest)

    def idle_slots(self, pool: str) -> int:
        """How many bytes a pool, as input and result, exceeds the slots read and written by."""
        if (slots := self.arrays.get("state_indices")) is None:
            return 0
        rows, moved = self.arrays[pool].shape[0], size(slots) + math.prod(slots.shape[:2])
        return nbytes(self.arrays[pool]) * (2 * rows - min(moved, 2 * rows)) // max(rows, 1)


def size(x: Any) -> int:
    return math.prod(x.shape)


def nbytes(*arrays: Any) -> int:
    """The bytes of all that have a shape and a dtype."""
    return sum(size(x) * x.dtype.itemsize for x in arrays if hasattr(x, "dtype"))


def product_unit(*dtypes: Any, tf32: bool) -> str:
    """The unit that multiplies matrices of these dtypes, which are JAX's or torch's."""
    widest = max(dtypes, key=lambda dtype: dtype.itemsize)
    if widest.itemsize == 1:
        return "float8" if "float" in str(widest) else "int8"
    name = str(widest).removeprefix("torch.")
    if name in ("bfloat16", "float16", "float64"):
        return name
    return "tf32" if tf32 and name == "float32" else "float32"


def elementwise(elements: int, moved: int) -> Work:
    return Work("elementwise", elements, moved)


def matmul(results: int, contracted: int, moved: int, unit: str) -> Work:
    return Work("matmul", 2 * results * contracted, moved, unit)


def convolution(results: int, contracted: int, moved: int, unit: str) -> Work:
    return Work("convolution", 2 * results * contracted, moved, unit)


def used_groups(weight_bytes: int, groups: int, rows: int) -> int:
    """The bytes of grouped weights that `rows` rows can touch: a row belongs to one group."""
    return weight_bytes * min(groups, rows) // max(groups, 1)


def attention(
    query: Sequence[int],
    keys: int,
    value_size: int,
    moved: int,
    unit: str,
    *,
    window: tuple[int | None, int | None],
    backward: bool,
) -> Work:
    """A fused kernel, which never stores the scores and skips those outside the window.

    Args:
        query: The shape `[..., T, K]`, with batch and heads in front.
        keys: The number of keys.
        value_size: A value head's.
        moved: The bytes of all inputs and results.
        unit: As in `Work`.
        window: Query i sees the keys from `i − left` to `i + right`. None is no limit.
        backward: That pass forms the scores again, and four more products.
    """
    *heads, length, key_size = query
    (left, right), rows = window, np.arange(length)
    first = 0 * rows if left is None else np.maximum(rows - left, 0)
    stop = keys if right is None else np.minimum(rows + right + 1, keys)
    scores = math.prod(heads) * int(np.maximum(stop - first, 0).sum())
    if backward:
        return Work("attention_backward", 2 * scores * (3 * key_size + 2 * value_size), moved, unit)
    return Work("attention", 2 * scores * (key_size + value_size), moved, unit)
