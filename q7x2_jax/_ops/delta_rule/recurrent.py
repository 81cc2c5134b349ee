"""The gated delta rule one token at a time."""

from dataclasses import replace
from functools import partial

from jaxtyping import Array, Float, Int

from pallas_kernels.common.slots import SlotIndices
from pallas_kernels.delta_rule import passes
from pallas_kernels.delta_rule.common.arguments import Arguments, Options, Tokens
from pallas_kernels.delta_rule.recurrent import kernel
from q7x2_jax._core.declaration import declare
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._ops.delta_rule import cost, xla
from q7x2_jax._ops.delta_rule.op import INPUTS, RuleOp, triton_obstacle
from q7x2_jax._ops.delta_rule.shared import ROLES, StateLayout, rule_results, run_rule, state_axes


@declare(rule_results, ROLES, state_axes=state_axes, cost=cost.recurrent)
def recurrent_gated_delta_rule(
    q: Float[Array, "B T Hk K"],
    k: Float[Array, "B T Hk K"],
    v: Float[Array, "B T Hv V"],
    *,
    g: Float[Array, "B T Hv"] | Float[Array, "B T Hv K"],
    beta: Float[Array, "B T Hv"],
    scale: float | None = None,
    initial_state: Float[Array, "sequences Hv K V"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Array, "*B offsets"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    normalize_qk: bool = False,
    a_log: Float[Array, " Hv"] | None = None,
    dt_bias: Float[Array, " Hv"] | Float[Array, "Hv K"] | None = None,
    lower_bound: float | None = None,
    state_layout: StateLayout = "kv",
    state_indices: Int[Array, " sequences"] | Int[Array, "sequences depth"] | None = None,
    start_indices: Int[Array, " sequences"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "B T Hv V"], Float[Array, "sequences Hv K V"] | None]:
    """The gated delta rule, one token at a time: the faster form for decoding a few tokens.

    The arguments and results are those of `chunk_gated_delta_rule`, without snapshots and
    `parents`. A float32 state that is donated to `jax.jit` is updated in place.

    Args:
        state_indices: They may also hold a slot for each token, as speculative decoding needs. The
            state after token t of sequence n then goes to slot `[n, t]`, unless that is negative.
            No sequence may be longer than `depth`, and `start_indices` must be given.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> x, gates, pool = jnp.ones((2, 1, 4, 8)), jnp.ones((2, 1, 4)), jnp.zeros((5, 4, 8, 8))
        >>> o, pool = q7x2_jax.recurrent_gated_delta_rule(
        ...     x, x, x, g=-gates, beta=gates, initial_state=pool, state_indices=jnp.array([3, -1])
        ... )
        >>> pool.any(axis=(1, 2, 3)).tolist()
        [False, False, False, True, False]
    """
    indices = SlotIndices(state_indices, start_indices)
    return run_rule(
        _plain,
        _in_pool,
        Arguments(Tokens(q, k, v, g, beta, a_log, dt_bias), initial_state, cu_seqlens, indices),
        segment_ids=segment_ids,
        implementation=implementation,
        scale=scale,
        normalize_qk=normalize_qk,
        lower_bound=lower_bound,
        state_layout=state_layout,
        final_state=output_final_state,
    )


def _in_xla(call: Arguments, options: Options) -> tuple[Array, Array | None]:
    return xla.forward(call, replace(options, chunk=1))


# Both forms are one function, so the chunked form's backward pass serves here too.
_TRITON = Passes(kernel.forward, partial(passes.backward, "triton"), triton_obstacle)
_plain = RuleOp(
    recurrent_gated_delta_rule,
    INPUTS,
    {"xla": Passes(_in_xla, xla.backward), "triton": replace(_TRITON, recycles=("initial_state",))},
)
_in_pool = RuleOp(
    recurrent_gated_delta_rule,
    f"{INPUTS} state_indices start_indices",
    {"xla": Passes(_in_xla), "triton": _TRITON},
    suffix="_in_pool",
)
