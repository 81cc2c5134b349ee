"""Goes through a jaxpr, with its calls, branches and loops."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal

from pallas_kernels.runtime.lowering import assembly, elementwise, memory, tilewise
from pallas_kernels.runtime.lowering.writer import (
    IrValue,
    Writer,
    element_of,
    names,
    parameters,
    types,
)


def write_jaxpr(writer: Writer, jaxpr: Any, arguments: Sequence[Any]) -> list[IrValue]:
    """Writes a jaxpr, and gives its results."""
    if jaxpr.constvars:
        raise NotImplementedError("a Triton kernel cannot hold a constant array")
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for equation in jaxpr.eqns:
        results = _write_equation(writer, equation, _read(writer, known, equation.invars))
        known.update(zip(equation.outvars, results, strict=True))
    return _read(writer, known, jaxpr.outvars)


def _read(writer: Writer, known: dict[Any, Any], variables: Sequence[Any]) -> list[Any]:
    def constant(literal: Any) -> IrValue:
        return writer.constant(literal.val, element_of(literal.aval.dtype))

    return [constant(x) if isinstance(x, Literal) else known[x] for x in variables]


def _write_equation(writer: Writer, equation: Any, operands: list[Any]) -> Sequence[IrValue]:
    name, params = equation.primitive.name, equation.params
    if name in elementwise.RULES:
        shape = equation.outvars[0].aval.shape
        operands = [writer.broadcast(x, shape) for x in operands]
    if name not in _RULES:
        raise NotImplementedError(f"a Triton kernel cannot use the primitive {name}")
    results = _RULES[name](writer, *operands, **params)
    results = results if equation.primitive.multiple_results else [results]
    if [x.shape for x in results] != [x.aval.shape for x in equation.outvars]:
        raise NotImplementedError(f"a Triton kernel cannot use the primitive {name} in this way")
    return results


def _yield(writer: Writer, values: Sequence[IrValue]) -> None:
    writer.write(f"scf.yield {names(values)} : {types(values)}" if values else "scf.yield")


def _bind(inner: Sequence[IrValue], outer: Sequence[IrValue]) -> str:
    return ", ".join(f"{x} = {y}" for x, y in zip(inner, outer, strict=True))


def _cond(writer: Writer, index: IrValue, *operands: Any, branches: Sequence[Any]) -> list[IrValue]:
    if len(branches) != 2:
        raise NotImplementedError("a Triton kernel can choose only between two branches")
    is_first = elementwise.compare("eq", writer, index, writer.constant(0, index.element))
    results = [writer.fresh(x.shape, element_of(x.dtype)) for x in branches[0].out_avals]
    with writer.region(f"scf.if {is_first} -> ({types(results)}) ", results):
        _yield(writer, write_jaxpr(writer, branches[0], operands))
    with writer.region("else "):
        _yield(writer, write_jaxpr(writer, branches[1], operands))
    return results


def _while(
    writer: Writer,
    *operands: Any,
    cond_jaxpr: Any,
    cond_nconsts: int,
    body_jaxpr: Any,
    body_nconsts: int,
) -> list[IrValue]:
    tested, used = operands[:cond_nconsts], operands[cond_nconsts:][:body_nconsts]
    carry = operands[cond_nconsts + body_nconsts :]
    if _counts(body_jaxpr) and (end := _bound(cond_jaxpr, body_jaxpr)) is not None:
        known = dict(zip(cond_jaxpr.invars, (*tested, *carry), strict=True))
        return _count_up(writer, body_jaxpr, used, carry, *_read(writer, known, [end]))
    results, before, during = (writer.like(carry) for _ in range(3))
    opening = f"scf.while ({_bind(before, carry)}) : ({types(carry)}) -> ({types(carry)}) "
    with writer.region(opening, results):
        (goes_on,) = write_jaxpr(writer, cond_jaxpr, [*tested, *before])
        writer.write(f"scf.condition({goes_on}) {names(before)} : {types(before)}")
    with writer.region("do "):
        writer.write(f"^bb0({parameters(during)}):")
        _yield(writer, write_jaxpr(writer, body_jaxpr, [*used, *during]))
    return results


def _scan(writer: Writer, *operands: Any, jaxpr: Any, length: int, **_: Any) -> list[IrValue]:
    """Writes a `fori_loop` with static bounds. JAX drops its counter if nothing reads it."""
    if [x.shape for x in jaxpr.in_avals] != list(map(_shape, operands)):
        raise NotImplementedError("a Triton kernel cannot scan over an array")
    first, steps = len(operands) - len(jaxpr.out_avals), writer.constant(length, "i32")
    used, carry = operands[:first], operands[first:]
    if _counts(jaxpr):
        return _count_up(writer, jaxpr, used, carry, writer.same("arith.addi", carry[0], steps))
    zero = writer.constant(0, "i32")
    return _for(writer, zero, steps, carry, lambda _, xs: write_jaxpr(writer, jaxpr, [*used, *xs]))


def _shape(operand: IrValue | memory.Pointer) -> tuple[int, ...]:
    return operand.shape if isinstance(operand, IrValue) else operand.array.shape


def _count_up(
    writer: Writer, body: Any, used: Sequence[Any], carry: Sequence[IrValue], end: IrValue
) -> list[IrValue]:
    """A loop whose first carry counts up to `end`."""

    def step(counter: IrValue, rest: list[IrValue]) -> list[IrValue]:
        return write_jaxpr(writer, body, [*used, counter, *rest])[1:]

    results = _for(writer, carry[0], end, carry[1:], step)
    return [writer.same("arith.maxsi", carry[0], end), *results]


def _for(
    writer: Writer,
    start: IrValue,
    end: IrValue,
    carry: Sequence[IrValue],
    step: Callable[[IrValue, list[IrValue]], list[IrValue]],
) -> list[IrValue]:
    """Writes an `scf.for`, the only kind of loop that Triton pipelines."""
    (counter, *during), results = writer.like([start, *carry]), writer.like(carry)
    opening = f"scf.for {counter} = {start} to {end} step {writer.constant(1, 'i32')} "
    if carry:
        opening += f"iter_args({_bind(during, carry)}) -> ({types(carry)}) "
    with writer.region(opening + ": i32 ", results):
        _yield(writer, step(counter, during))
    return results


def _counts(body: Any) -> bool:
    """Whether a loop's first carry is an int32 to which it adds one."""
    if [(x.shape, x.dtype) for x in body.out_avals[:1]] != [((), jnp.int32)]:
        return False
    for equation in body.eqns:
        if equation.primitive.name == "add" and equation.outvars[0] is body.outvars[0]:
            counter, step = equation.invars
            is_one = isinstance(step, Literal) and step.val == 1
            return is_one and counter is body.invars[-len(body.outvars)]
    return False


def _bound(test: Any, body: Any) -> Any:
    """Returns `end` if the loop's test is `first carry < end` and the body leaves `end` alone."""
    if [x.primitive.name for x in test.eqns] != ["lt"]:
        return None
    (counter, end), carries = test.eqns[0].invars, len(body.outvars)
    carry = zip(test.invars[-carries:], body.invars[-carries:], body.outvars, strict=True)
    moves = any(x is end and before is not after for x, before, after in carry)
    return end if counter is test.invars[-carries] and not moves else None


_RULES: dict[str, Callable[..., Any]] = {
    **elementwise.RULES,
    **tilewise.RULES,
    **memory.RULES,
    **assembly.RULES,
    "cond": _cond,
    "jit": lambda writer, *operands, jaxpr, **_: write_jaxpr(writer, jaxpr, operands),
    "scan": _scan,
    "while": _while,
}
