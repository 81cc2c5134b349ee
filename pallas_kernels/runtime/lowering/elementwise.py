"""The rules for primitives that act on each element alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pallas_kernels.runtime.lowering.writer import IrValue, Writer, element_of, type_of

# For floats and for integers. Unlike XLA's, the larger of a NaN and a number is the number.
_ARITHMETIC = {
    "add": ("addf", "addi"),
    "sub": ("subf", "subi"),
    "mul": ("mulf", "muli"),
    "div": ("divf", "divsi"),
    "rem": ("remf", "remsi"),
    "max": ("maxnumf", "maxsi"),
    "min": ("minnumf", "minsi"),
    "and": (None, "andi"),
    "or": (None, "ori"),
    "xor": (None, "xori"),
    "shift_left": (None, "shli"),
    "shift_right_arithmetic": (None, "shrsi"),
}
_COMPARISONS = {
    "eq": ("oeq", "eq"),
    "ne": ("une", "ne"),
    "lt": ("olt", "slt"),
    "le": ("ole", "sle"),
    "gt": ("ogt", "sgt"),
    "ge": ("oge", "sge"),
}
# For bools: taken as signed, a true one is −1.
_UNSIGNED = dict(maxsi="maxui", minsi="minui", slt="ult", sle="ule", sgt="ugt", sge="uge")
_LIBDEVICE = {
    "abs": "fabsf",
    "exp": "expf",
    "exp2": "exp2f",
    "log": "logf",
    "log1p": "log1pf",
    "rsqrt": "rsqrtf",
}


def _variant(x: IrValue, for_floats: Any, for_integers: str) -> str:
    if x.element == "i1":
        return _UNSIGNED.get(for_integers, for_integers)
    return for_floats if x.is_float else for_integers


def arithmetic(name: str, writer: Writer, a: IrValue, b: IrValue, **_: Any) -> IrValue:
    return writer.same(f"arith.{_variant(a, *_ARITHMETIC[name])}", a, b)


def compare(name: str, writer: Writer, a: IrValue, b: IrValue) -> IrValue:
    operation = f"{'cmpf' if a.is_float else 'cmpi'} {_variant(a, *_COMPARISONS[name])}"
    return writer.define(a.shape, "i1", f"arith.{operation}, {a}, {b} : {a.type}")


def convert(writer: Writer, x: IrValue, element: str) -> IrValue:
    if x.element == element:
        return x
    if element == "i1":
        return compare("ne", writer, x, writer.constant(0, x.element, x.shape))
    if x.element == "i1":
        operation = "extui" if element.startswith("i") else "uitofp"
    elif not x.is_float:
        operation = {"i32": "trunci", "i64": "extsi"}.get(element, "sitofp")
    elif element.startswith("i"):
        operation = "fptosi"
    elif element == "f32":
        operation = "truncf" if x.element == "f64" else "extf"
    else:
        x, operation = convert(writer, x, "f32"), "extf" if element == "f64" else "truncf"
    text = f"arith.{operation} {x} : {x.type} to {type_of(x.shape, element)}"
    return writer.define(x.shape, element, text)


def _library(name: str, writer: Writer, x: IrValue, **_: Any) -> IrValue:
    if x.element != "f32":
        raise NotImplementedError(f"a Triton kernel has {name} only for float32, got {x.element}")
    attributes = f'{{libname = "", libpath = "", pure = true, symbol = "__nv_{_LIBDEVICE[name]}"}}'
    text = f"tt.extern_elementwise {x} {attributes} : ({x.type}) -> {x.type}"
    return writer.define(x.shape, x.element, text)


def _select(writer: Writer, condition: IrValue, *cases: IrValue) -> IrValue:
    if condition.element != "i1":
        raise NotImplementedError("a Triton kernel selects only by a bool")
    no, yes = cases
    text = f"arith.select {condition}, {yes}, {no} : {condition.type}, {yes.type}"
    return writer.define(yes.shape, yes.element, text)


def _bitcast(writer: Writer, x: IrValue, new_dtype: Any) -> IrValue:
    element = element_of(new_dtype)
    text = f"tt.bitcast {x} : {x.type} -> {type_of(x.shape, element)}"
    return writer.define(x.shape, element, text)


def _negate(writer: Writer, x: IrValue) -> IrValue:
    return arithmetic("sub", writer, writer.constant(0, x.element, x.shape), x)


def _invert(writer: Writer, x: IrValue) -> IrValue:
    return arithmetic("xor", writer, x, writer.constant(-1, x.element, x.shape))


RULES: dict[str, Callable[..., IrValue]] = {
    **{name: partial(arithmetic, name) for name in _ARITHMETIC},
    **{name: partial(compare, name) for name in _COMPARISONS},
    **{name: partial(_library, name) for name in _LIBDEVICE},
    "bitcast_convert_type": _bitcast,
    "convert_element_type": lambda w, x, new_dtype, **_: convert(w, x, element_of(new_dtype)),
    "neg": _negate,
    "not": _invert,
    "select_n": _select,
    "square": lambda w, x: arithmetic("mul", w, x, x),
}
"""Each gets operands that already have the result's shape."""
