"""The private interfaces of JAX that this package uses."""

import math
from typing import Any

from jax._src.dispatch import apply_primitive
from jax._src.xla_bridge import backends_are_initialized

__all__ = ["apply_primitive", "backends_are_initialized", "is_donated"]


def is_donated(context: Any, operand: Any) -> bool:
    """Whether the program being lowered is given, for good, an argument of the operand's size.

    A lowering rule cannot see where its operands come from, so this is a guess. It only guides
    speed: where it is wrong, XLA makes a copy.
    """

    def kind(value: Any) -> tuple[int, Any]:
        return math.prod(value.type.shape), value.type.element_type

    table = context.module_context.symbol_table
    if "main" not in table or "arg_attrs" not in (main := table["main"]).attributes:
        return False
    return any(
        ("tf.aliasing_output" in marks or "jax.buffer_donor" in marks) and kind(x) == kind(operand)
        for x, marks in zip(main.arguments, main.attributes["arg_attrs"], strict=True)
    )
