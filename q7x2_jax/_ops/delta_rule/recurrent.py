"""The gated delta rule one token at a time."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.delta_rule.triton import passes as triton_chunks
from pallas_kernels.delta_rule.triton import recurrent as triton
from q7x2_jax._core.checks import Spec, as_arrays, as_int32, by_row
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._core.primitive import Op
from q7x2_jax._core.refusals import screen_offsets
from q7x2_jax._ops.delta_rule import xla_chunked as xla_chunks
from q7x2_jax._ops.delta_rule import xla_recurrent as xla
from q7x2_jax._ops.delta_rule.shared import (
    TOKEN_AXES,
    check_rule,
    rescaled,
    rule_specs,
    split_scale,
    triton_obstacle,
)


def recurrent_gated_delta_rule(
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
    state_indices: Int[Array, " sequences"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "B T Hv V"], Float[Array, "sequences Hv K V"] | None]:
    """The gated delta rule, one token at a time: the faster form for decoding a few tokens.

    The arguments and results are those of `chunk_gated_delta_rule`, and one more. A float32 state
    that is donated to `jax.jit` is updated in place.

    Args:
        state_indices: A slot for each sequence. `initial_state` is then a pool `[P, Hv, K, V]`, in
            which each sequence reads and writes its slot. The pool is always returned, in its own
            dtype, and is updated in place if it is donated. A negative index is a padding row: its
            output is 0 and it writes nothing. An index of P or more, or one that is repeated,
            raises; if it is traced or on a GPU, those sequences give NaN and write nothing. A call
            with a pool has no gradient.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> x, gates, pool = jnp.ones((2, 1, 4, 8)), jnp.ones((2, 1, 4)), jnp.zeros((5, 4, 8, 8))
        >>> o, pool = q7x2_jax.recurrent_gated_delta_rule(
        ...     x, x, x, g=-gates, beta=gates, initial_state=pool, state_indices=jnp.array([3, -1])
        ... )
        >>> pool.any(axis=(1, 2, 3)).tolist()
        [False, False, False, True, False]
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
        state_indices=state_indices,
        implementation=implementation,
    )
    if state_indices is None:
        offsets, state = by_row(v.shape[0], cu_seqlens, initial_state)
        op, rest = recurrent_rule, [state, offsets]
    else:
        offsets, indices = by_row(v.shape[0], cu_seqlens, as_int32(state_indices))
        op, rest = recurrent_rule_in_pool, [initial_state, offsets, indices]
    static_scale, rescale = split_scale(scale, k.shape[3])
    out, state = op(
        *(q, k, v, g, beta, *rest),
        implementation=implementation,
        scale=static_scale,
        normalize=bool(normalize_qk),
        final_state=final is not None,
    )
    return rescaled(out, rescale), None if final is None else state.reshape(final.shape)


def describe(
    q: Any, k: Any, v: Any, *, initial_state: Any, state_indices: Any, **arguments: Any
) -> tuple[Spec, Spec | None]:
    """Checks the arguments of `recurrent_gated_delta_rule`, and gives its results' shapes."""
    sizes, out = check_rule(q, k, v, **arguments), Spec(v.shape, v.dtype)
    if state_indices is not None:
        if initial_state is None:
            raise ValueError("state_indices needs a pool as initial_state, got None")
        sizes.pool("initial_state", initial_state, "Hv K V", state_indices)
        return out, Spec(initial_state.shape, initial_state.dtype)
    if initial_state is not None:
        sizes.floats("initial_state", initial_state, "sequences Hv K V")
    state = Spec(sizes.shape("sequences Hv K V"), jnp.float32)
    return out, state if arguments["output_final_state"] else None


def _pool_specs(
    q: Any, k: Any, v: Any, g: Any, beta: Any, pool: Any, *_: Any, **__: Any
) -> list[Spec]:
    return [Spec(x.shape, x.dtype) for x in (v, pool)]


# Both forms are one function, so the chunked form's backward pass serves here too.
recurrent_rule = Op(
    "recurrent_gated_delta_rule",
    inputs=(*TOKEN_AXES, "b n h k v", "b offsets"),
    outputs=("b t h v", "b n h k v"),
    differentiable=6,
    separable="h",
    specs=rule_specs,
    screen=partial(screen_offsets, 6),
    implementations={
        "xla": Passes(xla.forward, partial(xla_chunks.backward, chunk=64)),
        "triton": Passes(
            triton.forward, partial(triton_chunks.backward, chunk=64), triton_obstacle, recycles=5
        ),
    },
)

recurrent_rule_in_pool = Op(
    "recurrent_gated_delta_rule_in_pool",
    inputs=(*TOKEN_AXES, "p h k v", "b offsets", "b n"),
    outputs=("b t h v", "p h k v"),
    differentiable=0,
    separable="h",
    specs=_pool_specs,
    screen=partial(screen_offsets, 6),
    implementations={
        "xla": Passes(xla.forward_in_pool),
        "triton": Passes(triton.forward, obstacle=triton_obstacle),
    },
)
