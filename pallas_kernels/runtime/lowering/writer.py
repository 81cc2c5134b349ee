"""Values of Triton IR, and the text that defines them."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

_DTYPES = {
    "i1": jnp.bool_,
    "i8": jnp.int8,
    "i32": jnp.int32,
    "i64": jnp.int64,
    "bf16": jnp.bfloat16,
    "f16": jnp.float16,
    "f32": jnp.float32,
}
# Bytes are only for the lowering's own use, as the form of a bool in memory.
_ELEMENTS = {jnp.dtype(dtype): element for element, dtype in _DTYPES.items() if element != "i8"}

Shape = tuple[int, ...]


class IrValue(NamedTuple):
    """A scalar or a tile. In an f-string it stands for its name."""

    name: str
    shape: Shape
    element: str

    def __str__(self) -> str:
        return self.name

    @property
    def type(self) -> str:
        return type_of(self.shape, self.element)

    @property
    def is_float(self) -> bool:
        return self.element in ("bf16", "f16", "f32", "f64")


def element_of(dtype: Any) -> str:
    if jnp.dtype(dtype) not in _ELEMENTS:
        raise NotImplementedError(f"a Triton kernel cannot hold {jnp.dtype(dtype)}")
    return _ELEMENTS[jnp.dtype(dtype)]


def type_of(shape: Shape, element: str) -> str:
    return f"tensor<{'x'.join(map(str, shape))}x{element}>" if shape else element


def names(values: Sequence[IrValue]) -> str:
    return ", ".join(x.name for x in values)


def types(values: Sequence[IrValue]) -> str:
    return ", ".join(x.type for x in values)


def parameters(values: Sequence[IrValue]) -> str:
    return ", ".join(f"{x}: {x.type}" for x in values)


class Writer:
    """Collects the lines of a module. `same_bits` is that of the kernel's launch."""

    def __init__(self, same_bits: bool) -> None:
        self.same_bits = same_bits
        self.lines: list[str] = []
        self._numbers, self._depth = itertools.count(), 0

    def fresh(self, shape: Shape, element: str) -> IrValue:
        """A value that the caller has yet to define."""
        if any(size & (size - 1) for size in shape):
            raise ValueError(f"the sizes of a tile must be powers of two, got {list(shape)}")
        return IrValue(f"%v{next(self._numbers)}", tuple(shape), element)

    def like(self, values: Sequence[IrValue]) -> list[IrValue]:
        return [self.fresh(x.shape, x.element) for x in values]

    def write(self, line: str, results: Sequence[IrValue] = ()) -> None:
        self.lines.append("  " * self._depth + (f"{names(results)} = " if results else "") + line)

    @contextlib.contextmanager
    def region(
        self, opening: str, results: Sequence[IrValue] = (), then: str = ""
    ) -> Iterator[None]:
        """Puts braces around what is written meanwhile."""
        self.write(opening + "{", results)
        self._depth += 1
        yield
        self._depth -= 1
        self.write("}" + then)

    def define(self, shape: Shape, element: str, text: str) -> IrValue:
        result = self.fresh(shape, element)
        self.write(text, [result])
        return result

    def same(self, operation: str, *operands: IrValue) -> IrValue:
        """An operation whose operands and result have one type."""
        x = operands[0]
        return self.define(x.shape, x.element, f"{operation} {names(operands)} : {x.type}")

    def rearranged(self, operation: str, x: IrValue, shape: Shape, attributes: str = "") -> IrValue:
        text = f"{operation} {x}{attributes} : {x.type} -> {type_of(shape, x.element)}"
        return self.define(shape, x.element, text)

    def constant(self, number: Any, element: str, shape: Shape = ()) -> IrValue:
        scalar = np.asarray(number).astype(_DTYPES[element])
        if element == "i1":
            text = str(bool(scalar)).lower()
        elif element.startswith("i"):
            text = f"{scalar} : {element}"
        else:  # Bits are exact, and the only way to spell an infinity.
            text = f"{int(scalar.view(f'u{scalar.itemsize}')):#x} : {element}"
        return self.broadcast(self.define((), element, f"arith.constant {text}"), shape)

    def arange(self, size: int) -> IrValue:
        text = f"tt.make_range {{end = {size} : i32, start = 0 : i32}} : tensor<{size}xi32>"
        return self.define((size,), "i32", text)

    def broadcast(self, x: IrValue, shape: Shape, axes: Sequence[int] | None = None) -> IrValue:
        """`axes` says where those of x lie in the result, if it has more."""
        if x.shape and axes is not None:
            for axis in sorted(set(range(len(shape))) - set(axes)):
                wider = (*x.shape[:axis], 1, *x.shape[axis:])
                x = self.rearranged("tt.expand_dims", x, wider, f" {{axis = {axis} : i32}}")
        if x.shape == shape:
            return x
        return self.rearranged("tt.broadcast" if x.shape else "tt.splat", x, shape)
