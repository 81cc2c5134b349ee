"""Causal softmax attention for plain, packed and tree-shaped rows, and for a cache."""

from typing import Any

from jaxtyping import Array, Float, Int

from pallas_kernels.attention.backward import backward
from pallas_kernels.attention.forward import forward
from pallas_kernels.attention.tiling import LARGEST_HEAD
from q7x2_jax._core.checks import Spec
from q7x2_jax._core.cost.work import Use, Work, attention, nbytes, product_unit
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes, width_obstacle
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.attention import xla


def _specs(q: Any, k: Any, v: Any, *_: Any) -> list[Spec]:
    return [Spec((*q.shape[:-1], v.shape[-1]), q.dtype)]


def _cost(use: Use) -> Work:
    """The mask's values are not known, so a row counts as one sequence that fills its cache."""
    q, v = use.arrays["q"], use.arrays["v"]
    (*rows, length, heads, group, size), (keys, _, value_size) = q.shape, v.shape[-3:]
    moved = nbytes(*use.arrays.values(), *use.cotangents, *use.results)
    shape, unit = (*rows, heads, group, length, size), product_unit(q.dtype, tf32=True)
    window = None, keys - length
    return attention(shape, keys, value_size, moved, unit, window=window, backward=use.backward)


@declare(
    lambda _, call: _specs(call.q, call.k, call.v)[0],
    {Role.ACTIVATION: "q k v", Role.POSITIONS: "last ends"},
    cost=_cost,
    is_private=True,
    in_torch=False,
)
def causal_attention(
    q: Float[Array, "B T Hk G K"],
    k: Float[Array, "B S Hk K"],
    v: Float[Array, "B S Hk V"],
    last: Int[Array, "B T"] | None = None,
    ends: Int[Array, "B S"] | None = None,
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "B T Hk G V"]:
    """Query i sees key j if `j ≤ last[i] < ends[j]`. Private.

    `last` lies in `[0, S)`, and is i by default. By default no key has an end.
    """
    return _op(q, k, v, last, ends, implementation=implementation)[0]


def _obstacle(q: Any, k: Any, v: Any, *_: Any) -> str | None:
    return width_obstacle("heads", max(k.shape[3], v.shape[3]), LARGEST_HEAD)


_op = Op(
    causal_attention,
    "q k v last ends",
    specs=_specs,
    implementations={"xla": Passes(xla.forward), "triton": Passes(forward, backward, _obstacle)},
    separable="h",
)
