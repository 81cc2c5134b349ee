"""The inputs of the delta rule, from a layer's projections."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import gating as triton
from q7x2_jax._core.checks import Sizes, Spec, as_arrays
from q7x2_jax._core.dispatch import Implementation, Passes, check_implementation
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.delta_rule.shared import check_groups
from q7x2_jax._ops.gating import xla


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
    q, k, b, a, a_log, dt_bias = as_arrays(q, k, b, a, a_log, dt_bias)
    describe(q, k, b=b, a=a, a_log=a_log, dt_bias=dt_bias, implementation=implementation)
    return gating(
        q,
        k,
        b,
        a,
        a_log,
        dt_bias,
        implementation=implementation,
        beta_scale=1.0,
        beta_dtype=b.dtype,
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
    describe_gates(b, a, a_log, dt_bias, implementation=implementation)
    options = {"beta_scale": float(beta_scale), "beta_dtype": jnp.dtype(jnp.float32)}
    return gating(None, None, b, a, a_log, dt_bias, implementation=implementation, **options)[2:]


def describe(q: Any, k: Any, *, implementation: Any, **gates: Any) -> tuple[Spec | None, ...]:
    """Checks the arguments of `fused_gdn_gating`, and gives its results' shapes."""
    sizes = Sizes()
    sizes.floats("q", q, "B T Hk K")
    sizes.floats("k", k, "B T Hk K", like=q)
    _check_gates(sizes, implementation, **gates)
    check_groups(sizes, "b")
    return _specs(q, k, gates["b"], beta_dtype=gates["b"].dtype)


def describe_gates(
    b: Any, a: Any, a_log: Any, dt_bias: Any, *, implementation: Any, **_: Any
) -> Any:
    """Checks the arguments of `gdn_gates`, and gives its results' shapes."""
    _check_gates(Sizes(), implementation, b, a, a_log, dt_bias)
    return _specs(None, None, b, beta_dtype=jnp.float32)[2:]


def _check_gates(
    sizes: Sizes, implementation: Any, b: Any, a: Any, a_log: Any, dt_bias: Any
) -> None:
    sizes.floats("b", b, "B T Hv")
    sizes.floats("a", a, "B T Hv")
    sizes.floats("a_log", a_log, "Hv")
    sizes.floats("dt_bias", dt_bias, "Hv")
    check_implementation(implementation)


def _specs(q: Any, k: Any, b: Any, *_: Any, beta_dtype: Any, **__: Any) -> tuple[Spec | None, ...]:
    repeated = None if q is None else Spec((*b.shape, q.shape[3]), q.dtype)
    return repeated, repeated, Spec(b.shape, beta_dtype), Spec(b.shape, jnp.float32)


def _obstacle(q: Any, k: Any, b: Any, *_: Any, **__: Any) -> str | None:
    if max(b.shape[2], 0 if q is None else q.shape[3]) > triton.LARGEST_WIDTH:
        return f"the kernels take up to {triton.LARGEST_WIDTH} heads, and as many channels in one"
    return None


gating = Op(
    "fused_gdn_gating",
    inputs=("b t h k", "b t h k", "b t h", "b t h", "h", "h"),
    outputs=("b t h k", "b t h k", "b t h", "b t h"),
    differentiable=6,
    separable="t h",
    specs=_specs,
    implementations={
        "xla": Passes(xla.gating),
        "triton": Passes(triton.forward, triton.backward, _obstacle),
    },
)
