"""The inputs of the delta rule, from a layer's projections."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import gating as triton
from q7x2_jax._core.checks import Sizes, Spec, check_groups
from q7x2_jax._core.cost.work import Use, Work, size
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.gating import xla


def _specs(q: Any, k: Any, b: Any, *_: Any, beta_dtype: Any, **__: Any) -> tuple[Spec | None, ...]:
    repeated = None if q is None else Spec((*b.shape, q.shape[3]), q.dtype)
    return repeated, repeated, Spec(b.shape, beta_dtype), Spec(b.shape, jnp.float32)


def _results(sizes: Sizes, call: Any) -> tuple[Spec | None, ...]:
    sizes.floats("k", call.k, "B T Hk K", like=call.q)
    check_groups(sizes, "b")
    return _specs(call.q, call.k, call.b, beta_dtype=call.b.dtype)


def _cost(use: Use) -> Work:
    q, b = use.arrays["q"], use.arrays["b"]
    if q is None:
        return use.work("fused_gdn_gating/gates", 10 * size(b))
    return use.work("fused_gdn_gating", 6 * size(q) + 10 * size(b))


@declare(_results, {Role.TOKENS: "q k b a"}, cost=_cost, cost_variants=("gates",))
def fused_gdn_gating(
    q: Float[Array, "B T Hk K"],
    k: Float[Array, "B T Hk K"],
    *,
    b: Float[Array, "B T Hv"],
    a: Float[Array, "B T Hv"],
    a_log: Float[Array, " Hv"],
    dt_bias: Float[Array, " Hv"],
    implementation: Implementation | None = None,
) -> tuple[
    Float[Array, "B T Hv K"],
    Float[Array, "B T Hv K"],
    Float[Array, "B T Hv"],
    Float[Array, "B T Hv"],
]:
    """Turns a Gated DeltaNet layer's projections into the arguments of the delta rule.

    The rules can read grouped heads and normalise by themselves, which spares this copy of q and k.

    Args:
        q: Queries, after the convolution.
        k: Keys, in q's dtype.
        b: The projection that sets the strength of a write. Hv is a multiple of Hk.
        a: The projection that sets the decay.
        a_log: The log of each value head's rate of decay; transformers' `A_log`.
        dt_bias: Added to a.
        implementation: `"triton"`, `"xla"`, or None for the fastest that fits.

    Returns:
        q and k, L2-normalised and repeated to Hv heads; `beta = sigmoid(b)` in b's dtype; and
        `g = −exp(a_log)·softplus(a + dt_bias)` in float32.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> x, gates, heads = jnp.ones((1, 5, 2, 16)), jnp.zeros((1, 5, 4)), jnp.zeros(4)
        >>> q, k, beta, g = q7x2_jax.fused_gdn_gating(
        ...     x, x, b=gates, a=gates, a_log=heads, dt_bias=heads
        ... )
        >>> q.shape, beta[0, 0].tolist()
        ((1, 5, 4, 16), [0.5, 0.5, 0.5, 0.5])
    """
    options = {"beta_scale": 1.0, "beta_dtype": b.dtype}
    return gating(q, k, b, a, a_log, dt_bias, implementation=implementation, **options)


@declare(
    lambda _, call: _specs(None, None, call.b, beta_dtype=jnp.float32)[2:],
    {Role.TOKENS: "b a"},
    is_private=True,
)
def gdn_gates(
    b: Float[Array, "B T Hv"],
    a: Float[Array, "B T Hv"],
    a_log: Float[Array, " Hv"],
    dt_bias: Float[Array, " Hv"],
    *,
    beta_scale: float = 1.0,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "B T Hv"], Float[Array, "B T Hv"]]:
    """`beta_scale·sigmoid(b)` and g, both in float32, as the layers take them. Private."""
    options = {"beta_scale": float(beta_scale), "beta_dtype": jnp.dtype(jnp.float32)}
    return gating(None, None, b, a, a_log, dt_bias, implementation=implementation, **options)[2:]


def _obstacle(q: Any, k: Any, b: Any, *_: Any, **__: Any) -> str | None:
    if max(b.shape[2], 0 if q is None else q.shape[3]) > triton.LARGEST_WIDTH:
        return f"the kernels take up to {triton.LARGEST_WIDTH} heads, and as many channels in one"
    return None


gating = Op(
    fused_gdn_gating,
    "q k b a a_log dt_bias",
    separable="t h",
    specs=_specs,
    implementations={
        "xla": Passes(xla.gating),
        "triton": Passes(triton.forward, triton.backward, _obstacle),
    },
)
