"""The primitives for PTX in a Triton kernel, which runs once for each element of its operands."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from pallas_kernels.runtime.lowering.memory import Pointer, addresses, kernel_effect, tile_shape
from pallas_kernels.runtime.lowering.writer import IrValue, Writer, element_of, names, types

_REGISTERS = {"f32": "f", "i32": "r", "bf16": "h", "f16": "h"}  # A pointer takes an "l".


def ptx(text: str, dtypes: Sequence[Any], *operands: Any) -> list[jax.Array]:
    """`text` numbers its results, of these dtypes, and then the operands."""
    return ptx_p.bind(*operands, text=text, dtypes=tuple(map(jnp.dtype, dtypes)))


def _results(*operands: Any, text: str, dtypes: Sequence[Any]) -> Any:
    shape = tile_shape(operands, ())
    return [jax.core.ShapedArray(shape, x) for x in dtypes], {kernel_effect()}


ptx_p = Primitive("q7x2_ptx")
ptx_p.multiple_results = True
ptx_p.def_effectful_abstract_eval(_results)
address_p = Primitive("q7x2_address")  # Takes a ref and positions. Only `ptx` can use the result.
address_p.def_abstract_eval(
    lambda _, *index: jax.core.ShapedArray(tile_shape(index, ()), jnp.int32)
)


def inline_ptx(writer: Writer, *given: IrValue, text: str, dtypes: Sequence[Any]) -> list[IrValue]:
    shape = tile_shape(given, ())
    operands = [writer.broadcast(x, shape) for x in given]
    results = [writer.fresh(shape, element_of(x)) for x in dtypes]
    constraints = [f"={_REGISTERS[x.element]}" for x in results]
    constraints += [_REGISTERS.get(x.element, "l") for x in operands]
    attributes = f'constraints = "{",".join(constraints)}", packed_element = 1 : i32, pure = false'
    signature = f"{names(operands)} : {types(operands)} " * bool(operands) + f"-> {types(results)}"
    writer.write(f'tt.elementwise_inline_asm "{text}" {{{attributes}}} {signature}', results)
    return results


def _address(writer: Writer, ref: Pointer, *index: IrValue) -> IrValue:
    return addresses(writer, ref, index, (None,) * len(index))


RULES: dict[str, Callable[..., Any]] = {ptx_p.name: inline_ptx, address_p.name: _address}
