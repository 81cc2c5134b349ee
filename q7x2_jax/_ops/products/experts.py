"""Each row times its own expert's matrix.

That is `lax.ragged_dot`, which XLA serves on a GPU by multiplying every row with every matrix.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import expert_products as triton
from q7x2_jax._core.checks import Sizes, Spec, as_int32
from q7x2_jax._core.cost.work import Use, Work, matmul, nbytes, product_unit, size, used_groups
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._core.primitive import Op


def _specs(x: Any, weight: Any, *_: Any) -> list[Spec]:
    return [Spec((*x.shape[:2], weight.shape[3]), x.dtype)]


def _results(sizes: Sizes, call: Any) -> Spec:
    sizes["E+1"] = sizes["E"] + 1
    sizes.integers("offsets", call.offsets, "B E+1")
    return _specs(call.x, call.weight)[0]


def _cost(use: Use) -> Work:
    x, weight = use.arrays["x"], use.arrays["weight"]
    rows, (experts, depth, width) = size(x) // x.shape[-1], weight.shape[-3:]
    moved = nbytes(x) * (depth + width) // depth + used_groups(nbytes(weight), experts, rows)
    passes, unit = 1 + use.backward, product_unit(x.dtype, tf32=True)
    return matmul(passes * rows * width, depth, passes * moved, unit)


@declare(
    _results,
    {Role.ACTIVATION: "x weight", Role.OFFSETS: "offsets"},
    cost=_cost,
    is_private=True,
    in_torch=False,
)
def expert_products(
    x: Float[Array, "B T D"],
    weight: Float[Array, "B E D N"],
    offsets: Int[Array, "B offsets"],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "B T N"]:
    """`offsets` bound each expert's rows. Private.

    The matrices have a batch axis, so that their gradient is written in their own dtype, and not in
    float32 for a sum over the batch.
    """
    return _op(x, weight, as_int32(offsets), implementation=implementation)[0]


def _one_row(x: Array, weight: Array, offsets: Array) -> Array:
    y = lax.ragged_dot(jnp.roll(x, -offsets[0], 0), weight, jnp.diff(offsets))
    return jnp.roll(y, offsets[0], 0)


def _xla_forward(x: Array, weight: Array, offsets: Array) -> tuple[Array]:
    return (lax.map(lambda row: _one_row(*row), (x, weight, offsets)),)


def _xla_backward(x: Array, weight: Array, offsets: Array, dy: Array) -> tuple[Array, Array]:
    return jax.vjp(partial(_xla_forward, offsets=offsets), x, weight)[1]((dy,))


_op = Op(
    expert_products,
    "x weight offsets",
    specs=_specs,
    implementations={
        "xla": Passes(_xla_forward, _xla_backward),
        "triton": Passes(triton.forward, triton.backward),
    },
)
