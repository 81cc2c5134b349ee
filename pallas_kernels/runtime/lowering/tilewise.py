"""The rules for primitives that make, rearrange, reduce or multiply whole tiles."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax import lax

from pallas_kernels.runtime.lowering.assembly import inline_ptx
from pallas_kernels.runtime.lowering.elementwise import arithmetic, convert
from pallas_kernels.runtime.lowering.writer import (
    IrValue,
    Shape,
    Writer,
    element_of,
    parameters,
    type_of,
)


def _iota(writer: Writer, dtype: Any, shape: Shape, dimension: int, **_: Any) -> IrValue:
    indices = convert(writer, writer.arange(shape[dimension]), element_of(dtype))
    return writer.broadcast(indices, shape, [dimension])


def _broadcast(
    writer: Writer, x: IrValue, shape: Shape, broadcast_dimensions: Sequence[int], **_: Any
) -> IrValue:
    return writer.broadcast(x, shape, broadcast_dimensions)


def _reshape(
    writer: Writer, x: IrValue, new_sizes: Shape, dimensions: Sequence[int] | None = None, **_: Any
) -> IrValue:
    x = x if dimensions is None else _transpose(writer, x, dimensions)
    return writer.rearranged("tt.reshape", x, new_sizes)


def _transpose(writer: Writer, x: IrValue, permutation: Sequence[int]) -> IrValue:
    order = f" {{order = array<i32: {', '.join(map(str, permutation))}>}}"
    return writer.rearranged("tt.trans", x, tuple(x.shape[i] for i in permutation), order)


def _split(writer: Writer, x: IrValue, sizes: Sequence[int], axis: int) -> list[IrValue]:
    if tuple(sizes) != (1, 1) or axis != len(x.shape) - 1:
        raise NotImplementedError("a Triton kernel can split only a last axis of two")
    # Triton's split drops the last axis. With a reshape alone, tiles go through shared memory more.
    x = _transpose(writer, _reshape(writer, x, (*x.shape, 1)), (*range(axis), axis + 1, axis))
    halves = [writer.fresh(x.shape[:-1], x.element) for _ in sizes]
    writer.write(f"tt.split {x} : {x.type} -> {halves[0].type}", halves)
    return halves


def _concatenate(writer: Writer, *parts: IrValue, dimension: int) -> IrValue:
    if [x.shape[dimension:] for x in parts] != [(1,), (1,)]:
        raise NotImplementedError("a Triton kernel can join only two last axes of one")
    a, b = (_reshape(writer, x, x.shape[:-1]) for x in parts)
    return writer.rearranged("tt.join", a, (*a.shape, 2), f", {b}")


def _combine(
    writer: Writer, operation: str, attributes: str, how: str, x: IrValue, shape: Shape
) -> IrValue:
    """A reduction or a scan, which takes two elements at a time, in an order of the compiler's."""
    if writer.same_bits and how == "add" and x.is_float and x.element != "f64":
        wide = _combine(writer, operation, attributes, how, convert(writer, x, "f64"), shape)
        return convert(writer, wide, x.element)
    result, pair = writer.fresh(shape, x.element), [writer.fresh((), x.element) for _ in "ab"]
    opening = f'"{operation}"({x}) <{{{attributes}}}> ('
    with writer.region(opening, [result], f") : ({x.type}) -> {result.type}"):
        writer.write(f"^bb0({parameters(pair)}):")
        writer.write(f"{operation}.return {arithmetic(how, writer, *pair)} : {x.element}")
    return result


def _reduce(how: str, writer: Writer, x: IrValue, axes: Sequence[int], **_: Any) -> IrValue:
    for axis in sorted(axes, reverse=True):
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        x = _combine(writer, "tt.reduce", f"axis = {axis} : i32", how, x, shape)
    return x


def _cumsum(writer: Writer, x: IrValue, axis: int, reverse: bool) -> IrValue:
    attributes = f"axis = {axis} : i32, reverse = {str(reverse).lower()}"
    return _combine(writer, "tt.scan", attributes, "add", x, x.shape)


def _dot(
    writer: Writer, a: IrValue, b: IrValue, dimension_numbers: Any, precision: Any, **params: Any
) -> IrValue:
    """The tensor cores cut float32 operands down to TF32, unless the precision is the highest."""
    ((a_axis, *more), (b_axis, *_)), (batch, _) = dimension_numbers
    if more or batch or (len(a.shape), len(b.shape)) != (2, 2):
        raise NotImplementedError("a Triton kernel multiplies only matrices")
    if not isinstance(precision, tuple | None):
        raise NotImplementedError("a Triton kernel takes no named algorithm for a product")
    a = a if a_axis == 1 else _transpose(writer, a, (1, 0))
    b = b if b_axis == 0 else _transpose(writer, b, (1, 0))
    shape = a.shape[0], b.shape[1]
    element = element_of(wanted) if (wanted := params["preferred_element_type"]) else a.element
    if writer.same_bits:  # In place of a known 0, Triton may put a later addend.
        (zero,) = inline_ptx(writer, text="mov.b32 $0, 0;", dtypes=["float32"])
        zero = writer.broadcast(convert(writer, zero, element), shape)
    else:
        zero = writer.constant(0, element, shape)
    # Without the mark XLA would round the operands first, and the `triton` package would not.
    how = ", inputPrecision = tf32 {tf32_arguments_rounded}"
    if lax.Precision.HIGHEST in (precision or ()):
        how = ""
    text = f"tt.dot {a}, {b}, {zero}{how} : {a.type} * {b.type} -> {type_of(shape, element)}"
    return writer.define(shape, element, text)


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "broadcast_to": lambda w, x, shape: w.broadcast(x, shape),
    "concatenate": _concatenate,
    "cumsum": _cumsum,
    "dot_general": _dot,
    "iota": _iota,
    "program_id": lambda w, axis: w.define((), "i32", f"tt.get_program_id {'xyz'[axis]} : i32"),
    "reduce_max": partial(_reduce, "max"),
    "reduce_min": partial(_reduce, "min"),
    "reduce_sum": partial(_reduce, "add"),
    "reshape": _reshape,
    "split": _split,
    "transpose": _transpose,
}
