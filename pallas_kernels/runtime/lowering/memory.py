"""The primitives for a kernel's arguments, masked loads and stores, and barriers, with their rules.

An index has an item for each axis of the array: the start of a run of `sizes[axis]` elements, or
with a size of None either one position or a tile of them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from pallas_kernels.runtime.lowering.elementwise import convert
from pallas_kernels.runtime.lowering.writer import IrValue, Shape, Writer, element_of, names

ALIGNMENT = 16  # Bytes. Each array must start at a multiple of this.

_Sizes = tuple[int | None, ...]


@functools.cache
def kernel_effect() -> Any:
    """An effect that keeps a store or a barrier from being dropped as unused."""
    from jax._src import effects

    kind = type("KernelEffect", (effects.Effect,), {})
    effects.control_flow_allowed_effects.add_type(kind)
    return kind()


class Pointer(NamedTuple):
    """A ref in Triton IR."""

    start: IrValue
    array: Any  # Its shape and dtype.


def narrow_elements(dtype: Any) -> int:
    """The size up to which an array is indexed with 32 bits, which is faster than with 64."""
    return 2**32 // max(jnp.dtype(dtype).itemsize, 2)


def is_wide(array: Any) -> bool:
    return math.prod(array.shape) > narrow_elements(array.dtype)


def stored_element(array: Any) -> str:
    return "i8" if array.dtype == jnp.bool_ else element_of(array.dtype)


def tile_shape(index: Sequence[Any], sizes: _Sizes) -> Shape:
    runs = tuple(size for size in sizes if size is not None)
    return runs or jnp.broadcast_shapes(*(getattr(x, "shape", ()) for x in index))


def _loaded(ref: Any, *operands: Any, sizes: _Sizes) -> Any:
    return jax.core.ShapedArray(tile_shape(operands[: len(sizes)], sizes), ref.dtype)


def size_argument(index: int) -> IrValue:
    return IrValue(f"%size{index}", (), "i32")


size_p = Primitive("q7x2_size")
size_p.def_abstract_eval(lambda index: jax.core.ShapedArray((), jnp.int32))
load_p = Primitive("q7x2_load")  # Takes a ref, the index and perhaps a mask.
load_p.def_abstract_eval(_loaded)
store_p = Primitive("q7x2_store")  # Takes a ref, the index, the value and perhaps a mask.
barrier_p = Primitive("q7x2_barrier")
for _primitive in store_p, barrier_p:
    _primitive.multiple_results = True
    _primitive.def_effectful_abstract_eval(lambda *_, **__: ([], {kernel_effect()}))


def addresses(writer: Writer, ref: Pointer, index: Sequence[IrValue], sizes: _Sizes) -> IrValue:
    if len(index) != len(ref.array.shape):
        raise ValueError(f"an array of shape {ref.array.shape} got {len(index)} indices")
    shape, counter = tile_shape(index, sizes), "i64" if is_wide(ref.array) else "i32"
    offsets, runs = writer.constant(0, counter, shape), iter(range(len(shape)))
    for axis, (start, size) in enumerate(zip(index, sizes, strict=True)):
        places, axes = convert(writer, start, counter), None
        if size is not None:
            steps, axes = convert(writer, writer.arange(size), counter), [next(runs)]
            places = writer.same("arith.addi", writer.broadcast(places, (size,)), steps)
        places = writer.broadcast(places, shape, axes)
        stride = writer.constant(math.prod(ref.array.shape[axis + 1 :]), counter, shape)
        offsets = writer.same("arith.addi", offsets, writer.same("arith.muli", places, stride))
    base = writer.broadcast(ref.start, shape)
    text = f"tt.addptr {base}, {offsets} : {base.type}, {offsets.type}"
    return writer.define(shape, base.element, text)


def _load(writer: Writer, ref: Pointer, *operands: IrValue, sizes: _Sizes) -> IrValue:
    index, masking = operands[: len(sizes)], operands[len(sizes) :]
    pointers, element = addresses(writer, ref, index, sizes), stored_element(ref.array)
    if masking:
        masking += (writer.constant(0, element, pointers.shape),)
    text = f"tt.load {names([pointers, *masking])} : {pointers.type}"
    return convert(
        writer, writer.define(pointers.shape, element, text), element_of(ref.array.dtype)
    )


def _store(writer: Writer, ref: Pointer, *operands: IrValue, sizes: _Sizes) -> list[IrValue]:
    index, (value, *mask) = operands[: len(sizes)], operands[len(sizes) :]
    pointers = addresses(writer, ref, index, sizes)
    value = convert(writer, value, stored_element(ref.array))
    writer.write(f"tt.store {names([pointers, value, *mask])} : {pointers.type}")
    return []


def _get(writer: Writer, ref: Pointer, *leaves: IrValue, tree: Any) -> IrValue:
    """`ref[i, j]`."""
    index = _positions(writer, tree.unflatten(leaves))
    return _load(writer, ref, *index, sizes=(None,) * len(index))


def _swap(writer: Writer, ref: Pointer, value: IrValue, *leaves: IrValue, tree: Any) -> IrValue:
    """`ref[i, j] = value`. Triton drops the load where nothing uses the old value."""
    old, index = _get(writer, ref, *leaves, tree=tree), _positions(writer, tree.unflatten(leaves))
    _store(writer, ref, *index, value, sizes=(None,) * len(index))
    return old


def _positions(writer: Writer, indexers: Sequence[Any]) -> list[IrValue]:
    index = [item for indexer in indexers for item in indexer.indices]
    if len(indexers) != 1 or not all(isinstance(item, IrValue | int) for item in index):
        raise NotImplementedError("a Triton kernel takes slices only in tiles.load and tiles.store")
    return [item if isinstance(item, IrValue) else writer.constant(item, "i32") for item in index]


def _barrier(writer: Writer) -> list[IrValue]:
    writer.write("gpu.barrier")
    return []


RULES: dict[str, Callable[..., Any]] = {
    size_p.name: lambda _, index: size_argument(index),
    load_p.name: _load,
    store_p.name: _store,
    barrier_p.name: _barrier,
    "get": _get,
    "swap": _swap,
}
