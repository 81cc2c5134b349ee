"""The gated delta rule over whole sequences."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.delta_rule.hopper import passes as hopper
from pallas_kernels.delta_rule.triton import passes as triton
from q7x2_jax._core.checks import (
    Spec,
    as_arrays,
    by_row,
    check_choice,
)
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._core.primitive import Op
from q7x2_jax._core.refusals import screen_offsets
from q7x2_jax._ops.delta_rule import xla_chunked as xla
from q7x2_jax._ops.delta_rule.shared import (
    TOKEN_AXES,
    check_rule,
    rescaled,
    rule_specs,
    split_scale,
    triton_obstacle,
)


def chunk_gated_delta_rule(
    q: Float[Array, "B T Hk K"],
    k: Float[Array, "B T Hk K"],
    v: Float[Array, "B T Hv V"],
    *,
    g: Float[Array, "B T Hv"],
    beta: Float[Array, "B T Hv"],
    scale: float | None = None,
    initial_state: Float[Array, "sequences Hv K V"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Array, "*B offsets"] | None = None,
    normalize_qk: bool = False,
    chunk_size: int = 64,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "B T Hv V"], Float[Array, "sequences Hv K V"] | None]:
    """The gated delta rule, computed a chunk of tokens at a time.

    For each token and value head, with a `[K, V]` state S:

        S ← exp(g)·S;   S ← S + k ⊗ beta·(v − Sᵀk);   o = scale·Sᵀq

    Args:
        q: Queries. q, k and v share a dtype: float32, bfloat16 or float16.
        k: Keys. Hv is a multiple of Hk, and value head h reads key head `h // (Hv // Hk)`.
        v: Values.
        g: The log of the decay: at most 0, and −inf forgets everything.
        beta: The strength of the write, from 0 to 2.
        scale: The factor of the output; `K ** -0.5` by default.
        initial_state: The state of each sequence, in any float dtype; 0 by default.
        output_final_state: Whether to return the states after the last tokens.
        cu_seqlens: Offsets that cut rows into sequences: `[N + 1]` if B is 1, or `[B, N + 1]`.
            Tokens outside them are padding, which may hold anything and gets 0 as output and
            gradient. States then have B·N rows. Offsets that decrease or leave the row raise; if
            they are traced or on a GPU, all of that row's results are NaN instead.
        normalize_qk: Whether to apply `x · rsqrt(Σx² + 1e-6)` to q and k first.
        chunk_size: 16, 32 or 64: the most tokens in a chunk. It changes only the speed.
        implementation: `"mosaic"` (Hopper, for 16-bit heads of 128), `"triton"`, `"xla"`, or None
            for the first of these that fits the device.

    Returns:
        The output in v's dtype, and the final states in float32 or None.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> q = k = jnp.ones((1, 100, 2, 32))
        >>> v, gates = jnp.ones((1, 100, 4, 64)), jnp.full((1, 100, 4), 0.5)
        >>> o, state = q7x2_jax.chunk_gated_delta_rule(
        ...     q, k, v, g=-gates, beta=gates, normalize_qk=True, output_final_state=True
        ... )
        >>> o.shape, state.shape
        ((1, 100, 4, 64), (1, 4, 32, 64))
    """
    q, k, v, g, beta, initial_state = as_arrays(q, k, v, g, beta, initial_state)
    _, final = describe(
        q,
        k,
        v,
        g=g,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        normalize_qk=normalize_qk,
        chunk_size=chunk_size,
        implementation=implementation,
    )
    offsets, state = by_row(v.shape[0], cu_seqlens, initial_state)
    static_scale, rescale = split_scale(scale, k.shape[3])
    out, state = chunk_rule(
        *(q, k, v, g, beta, state, offsets),
        implementation=implementation,
        scale=static_scale,
        normalize=bool(normalize_qk),
        chunk=int(chunk_size),
        final_state=final is not None,
    )
    return rescaled(out, rescale), None if final is None else state.reshape(final.shape)


def describe(
    q: Any, k: Any, v: Any, *, chunk_size: int, initial_state: Any, **arguments: Any
) -> tuple[Spec, Spec | None]:
    """Checks the arguments of `chunk_gated_delta_rule`, and gives its results' shapes."""
    sizes = check_rule(q, k, v, **arguments)
    check_choice("chunk_size", chunk_size, (16, 32, 64))
    if initial_state is not None:
        sizes.floats("initial_state", initial_state, "sequences Hv K V")
    state = Spec(sizes.shape("sequences Hv K V"), jnp.float32)
    return Spec(v.shape, v.dtype), state if arguments["output_final_state"] else None


def _mosaic_obstacle(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> str | None:
    if k.dtype == jnp.float32 or (k.shape[3], v.shape[3]) != (128, 128):
        return (
            f"the kernels take 16-bit heads of 128, got {k.dtype} with K={k.shape[3]} and "
            f"V={v.shape[3]}"
        )
    return None


chunk_rule = Op(
    "chunk_gated_delta_rule",
    inputs=(*TOKEN_AXES, "b n h k v", "b offsets"),
    outputs=("b t h v", "b n h k v"),
    differentiable=6,
    separable="h",
    specs=rule_specs,
    screen=partial(screen_offsets, 6),
    implementations={
        "xla": Passes(xla.forward, xla.backward),
        "triton": Passes(triton.forward, triton.backward, triton_obstacle),
        "mosaic": Passes(hopper.forward, hopper.backward, _mosaic_obstacle),
    },
)
