"""The gated delta rule one token at a time."""

from functools import partial
from typing import Any

from jaxtyping import Array, Float, Int

from pallas_kernels.delta_rule.triton import passes as triton_chunks
from pallas_kernels.delta_rule.triton import recurrent as triton
from q7x2_jax._core.checks import (
    Sizes,
    Spec,
    as_int32,
    by_row,
    by_sequence,
)
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.common.segments import Segments
from q7x2_jax._ops.delta_rule import cost
from q7x2_jax._ops.delta_rule import xla_chunked as xla_chunks
from q7x2_jax._ops.delta_rule import xla_recurrent as xla
from q7x2_jax._ops.delta_rule.shared import (
    INPUTS,
    ROLES,
    rescaled,
    rule_results,
    rule_specs,
    split_scale,
    triton_obstacle,
)


def _results(sizes: Sizes, call: Any) -> tuple[Spec, Spec | None]:
    (out, state), pool = rule_results(sizes, call), call.initial_state
    return out, state if call.state_indices is None else Spec(pool.shape, pool.dtype)


@declare(_results, ROLES | {Role.SLOTS: "state_indices"}, cost=cost.recurrent)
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
    segment_ids: Int[Array, "B T"] | None = None,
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
    segments = Segments.of(segment_ids, cu_seqlens)
    if state_indices is None:
        offsets, state = by_row(v.shape[0], segments.offsets, initial_state)
        op, rest = recurrent_rule, [state, offsets]
    else:
        offsets, indices = by_row(v.shape[0], cu_seqlens, as_int32(state_indices))
        op, rest = recurrent_rule_in_pool, [initial_state, offsets, indices]
    static_scale, rescale = split_scale(scale, k.shape[3])
    out, state = op(
        *map(segments.clear_gradient, (q, k, v, g, beta)),
        *rest,
        implementation=implementation,
        scale=static_scale,
        normalize=bool(normalize_qk),
        final_state=bool(output_final_state) or state_indices is not None,
    )
    out = rescaled(segments.clear(out), rescale)
    return out, by_sequence(state) if state_indices is None else state


def _pool_specs(
    q: Any, k: Any, v: Any, g: Any, beta: Any, pool: Any, *_: Any, **__: Any
) -> list[Spec]:
    return [Spec(x.shape, x.dtype) for x in (v, pool)]


# Both forms are one function, so the chunked form's backward pass serves here too.
recurrent_rule = Op(
    recurrent_gated_delta_rule,
    INPUTS,
    separable="h",
    specs=rule_specs,
    implementations={
        "xla": Passes(xla.forward, partial(xla_chunks.backward, chunk=64)),
        "triton": Passes(
            triton.forward,
            partial(triton_chunks.backward, chunk=64),
            triton_obstacle,
            recycles="initial_state",
        ),
    },
)

recurrent_rule_in_pool = Op(
    recurrent_gated_delta_rule,
    f"{INPUTS} state_indices",
    suffix="_in_pool",
    separable="h",
    specs=_pool_specs,
    implementations={
        "xla": Passes(xla.forward_in_pool),
        "triton": Passes(triton.forward, obstacle=triton_obstacle),
    },
)
