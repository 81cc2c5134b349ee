"""The causal convolution, cut along time: a device hands its last W−1 tokens to the next."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from q7x2_jax._core.checks import as_arrays, by_row
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.part import describe_part
from q7x2_jax._core.relay import conv_starts
from q7x2_jax._ops.conv.op import conv
from q7x2_jax.parallel._peers import AxisName, Peers


def causal_conv1d(
    x: Float[Array, "B T C"],
    weight: Float[Array, "C W"],
    bias: Float[Array, " C"] | None = None,
    *,
    axis_name: AxisName,
    initial_state: Float[Array, "sequences W-1 C"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Array, "*B offsets"] | None = None,
    activation: Literal["silu"] | None = "silu",
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "B T C"], Float[Array, "sequences W-1 C"] | None]:
    """`q7x2_jax.causal_conv1d` on rows whose tokens are spread over `axis_name`.

    Call it inside `jax.shard_map`. x and the output are this device's T tokens, which may be fewer
    than W−1. `cu_seqlens` and the states are those of whole rows, and are the same on every device
    along the axis: what depends on a value that differs is NaN.

    Example:
        >>> import jax, jax.numpy as jnp, q7x2_jax
        >>> mesh = jax.make_mesh((1,), ("time",), (jax.sharding.AxisType.Auto,))
        >>> cut = jax.P(None, "time")
        >>> @jax.shard_map(mesh=mesh, in_specs=(cut, jax.P()), out_specs=cut)
        ... def convolve(x, weight):
        ...     return q7x2_jax.parallel.causal_conv1d(x, weight, axis_name="time")[0]
        >>> jax.jit(convolve)(jnp.ones((1, 64, 8)), jnp.ones((8, 4))).shape
        (1, 64, 8)
    """
    x, weight, bias, initial_state = as_arrays(x, weight, bias, initial_state)
    peers = Peers.along(axis_name)
    options: dict[str, Any] = {"activation": activation, "implementation": implementation}
    _, final = describe_part(
        *("causal_conv1d", peers, x, weight, bias),
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        **options,
    )
    (batch, length, _), memory = x.shape, weight.shape[1] - 1
    part = peers.part(batch, length, cu_seqlens)
    _, given = by_row(batch, cu_seqlens, initial_state)
    local = partial(conv, parts=x.shape[2:], **options)
    if peers.count > 1 and length:
        given = None if given is None else peers.agreed(jnp.asarray(given, jnp.float32), jnp.nan)
        x, edge = _with_edge(x, min(length, memory))

        def advance(state: Array | None, offsets: Array) -> Array:
            taps = lax.stop_gradient(weight)
            return local(edge, taps, None, state, offsets, None, final_state=True)[1].astype(
                jnp.float32
            )

        given = conv_starts(part, given, memory, advance)
    y, state = local(x, weight, bias, given, part.offsets, None, final_state=final is not None)
    return y, None if final is None else part.finals(state).reshape(final.shape)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _with_edge(x: Array, size: int) -> tuple[Array, Array]:
    """Returns x and its last tokens, with a gradient that avoids a slice's pass over all of x."""
    return x, x[:, x.shape[1] - size :]


def _add_edge(size: int, _: None, cotangents: tuple[Array, Array]) -> tuple[Array]:
    dx, d_edge = cotangents
    start = dx.shape[1] - size
    return (lax.dynamic_update_slice_in_dim(dx, dx[:, start:] + d_edge, start, axis=1),)


_with_edge.defvjp(lambda x, size: (_with_edge(x, size), None), _add_edge)
