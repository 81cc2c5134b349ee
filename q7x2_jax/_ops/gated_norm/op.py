"""The gated RMS norm."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from jaxtyping import Array, Float

from pallas_kernels import gated_norm as triton
from q7x2_jax._core.checks import Sizes, Spec, check_epsilon
from q7x2_jax._core.cost.work import Use, Work, size
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes, width_obstacle
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.gated_norm import xla


def _results(sizes: Sizes, call: Any) -> Spec:
    check_epsilon(call.eps)
    return Spec(call.x.shape, call.x.dtype)


def _cost(use: Use) -> Work:
    return use.work("gated_rmsnorm", 8 * size(use.arrays["x"]))


@declare(_results, {Role.NORMALIZED: "x", Role.TOKENS: "z"}, cost=_cost, token_axes=-1)
def gated_rmsnorm(
    x: Float[Array, "*rows D"],
    z: Float[Array, "*rows D"],
    weight: Float[Array, " D"] | None = None,
    *,
    eps: float = 1e-6,
    activation: Literal["silu", "sigmoid"] = "silu",
    implementation: Implementation | None = None,
) -> Float[Array, "*rows D"]:
    """`weight · x·rsqrt(mean(x²) + eps) · activation(z)` over the last axis, in x's dtype.

    Args:
        x: What is normalised, such as the delta rule's output `[B, T, Hv, V]`.
        z: The gate, before its activation.
        weight: 1 by default.
        eps: Added to the mean square.
        activation: `"silu"` or `"sigmoid"`.
        implementation: `"triton"`, `"xla"`, or None for the fastest that fits.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> q7x2_jax.gated_rmsnorm(jnp.full(2, 8.0), jnp.zeros(2), eps=0, activation="sigmoid")
        Array([0.5, 0.5], dtype=float32)
    """
    # The first axis is the batch only if there is another for its rows.
    shape = (1,) * (3 - x.ndim) + x.shape
    (y,) = gated_norm(
        x.reshape(shape),
        z.reshape(shape),
        weight,
        implementation=implementation,
        eps=float(eps),
        activation=activation,
    )
    return y.reshape(x.shape)


def _obstacle(x: Any, *_: Any, **__: Any) -> str | None:
    return width_obstacle("rows", x.shape[-1], triton.LARGEST_WIDTH)


def _on_flat_rows(kernel: Callable[..., Any], *arrays: Any, **options: Any) -> list[Any]:
    """Runs a kernel on flattened rows. It merges axes only per device, which needs no gather."""
    shape = arrays[0].shape
    flat = shape[0], math.prod(shape[1:-1]), shape[-1]
    results = kernel(
        *(x if x is None or x.ndim == 1 else x.reshape(flat) for x in arrays), **options
    )
    return [x.reshape(shape) if x is not None and x.ndim == 3 else x for x in results]


gated_norm = Op(
    gated_rmsnorm,
    "x z weight",
    separable="...",
    specs=lambda x, *_, **__: [Spec(x.shape, x.dtype)],
    implementations={
        "xla": Passes(xla.gated_norm),
        "triton": Passes(
            partial(_on_flat_rows, triton.forward),
            partial(_on_flat_rows, triton.backward),
            _obstacle,
        ),
    },
)
