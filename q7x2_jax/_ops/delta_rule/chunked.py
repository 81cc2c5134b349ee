"""The gated delta rule over whole sequences."""

import math
from functools import partial
from types import SimpleNamespace
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.common.slots import SlotIndices
from pallas_kernels.delta_rule import passes
from pallas_kernels.delta_rule.common.arguments import Arguments, Tokens
from pallas_kernels.delta_rule.common.states import PENDING, resumable_size
from pallas_kernels.delta_rule.common.variants import VARIANTS
from q7x2_jax._core.checks import Sizes, Spec, check_choice
from q7x2_jax._core.declaration import declare
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._ops.delta_rule import cost, xla
from q7x2_jax._ops.delta_rule.op import (
    INPUTS,
    RuleOp,
    mosaic_obstacle,
    triton_obstacle,
    xla_obstacle,
)
from q7x2_jax._ops.delta_rule.shared import ROLES, rule_results, run_rule, state_axes


def _results(sizes: Sizes, call: SimpleNamespace) -> tuple[Spec, Spec | None]:
    check_choice("chunk_size", call.chunk_size, (16, 32, 64))
    if call.batch_invariant and call.parents is not None:
        raise ValueError(
            "batch_invariant and parents cannot both be given: a branch's chunks start where it "
            "does, and not where they would in a row of its own"
        )
    return rule_results(sizes, call)


def _check_layout(sizes: Sizes, call: SimpleNamespace) -> None:
    slots: tuple[int, ...] = getattr(call.state_indices, "shape", ())
    if call.state_layout != "resumable":
        if len(slots) == 2:
            raise ValueError(
                f"state_indices must have shape [sequences], got {list(slots)}. A slot for each "
                'token needs the recurrent rule, or state_layout="resumable".'
            )
        return
    if not call.batch_invariant:
        raise ValueError('state_layout="resumable" needs batch_invariant=True')
    if len(slots) == 2 and slots[1] > PENDING:
        raise ValueError(f"state_indices must have at most {PENDING} columns, got {slots[1]}")
    if (dtype := getattr(call.initial_state, "dtype", jnp.float32)) != jnp.float32:
        raise TypeError(f"a resumable initial_state must be float32, got {dtype}")
    sizes["R"] = resumable_size(sizes["K"], sizes["V"], math.prod(call.g.shape[3:]))


@declare(
    _results,
    ROLES,
    after={"beta": _check_layout},
    state_axes=state_axes,
    cost=cost.chunked,
    cost_variants=("float32", "other_heads", *(x.cost_kind for x in VARIANTS if x.cost_kind)),
)
def chunk_gated_delta_rule(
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
    parents: Int[Array, "*B parents"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    normalize_qk: bool = False,
    a_log: Float[Array, " Hv"] | None = None,
    dt_bias: Float[Array, " Hv"] | Float[Array, "Hv K"] | None = None,
    lower_bound: float | None = None,
    state_layout: Literal["kv", "vk", "resumable"] = "kv",
    state_indices: Int[Array, " sequences"] | Int[Array, "sequences depth"] | None = None,
    start_indices: Int[Array, " sequences"] | None = None,
    snapshot_at: Int[Array, " sequences"] | None = None,
    snapshot_indices: Int[Array, " sequences"] | None = None,
    chunk_size: int = 64,
    batch_invariant: bool = False,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "B T Hv V"], Float[Array, "sequences Hv K V"] | None]:
    """The gated delta rule, computed a chunk of tokens at a time.

    For each token and value head, with a `[K, V]` state S:

        S ← diag(exp(g))·S;   S ← S + k ⊗ beta·(v − Sᵀk);   o = scale·Sᵀq

    Args:
        q: Queries. q, k and v share a dtype: float32, bfloat16 or float16.
        k: Keys. Hv is a multiple of Hk, and value head h reads key head `h // (Hv // Hk)`.
        v: Values.
        g: The log of the decay: at most 0, and −inf forgets everything. It has one number for a
            head, or one for each of its key channels, as in Kimi delta attention. A positive one
            gives NaN in the kernels that take several tokens at a time.
        beta: The strength of the write, from 0 to 2.
        scale: The factor of the output; `K ** -0.5` by default.
        initial_state: The state of each sequence, in any float dtype; 0 by default.
        output_final_state: Whether to return the states after the last tokens.
        cu_seqlens: Offsets that cut rows into sequences: `[N + 1]` if B is 1, or `[B, N + 1]`.
            Tokens outside them are padding, which may hold anything and gets 0 as output and
            gradient. States then have B·N rows. Offsets that decrease or leave the row raise; if
            they are traced or on a GPU, all of that row's results are NaN instead.
        parents: `[N]` or `[B, N]`, which make the sequences a prefix tree. Sequence n continues
            the earlier sequence `parents[n]`, and −1 is a root. Only roots read `initial_state`.
            Other values are treated like bad offsets. A tree goes with no pool.
        segment_ids: In place of `cu_seqlens`. A sequence starts wherever the id changes, and 0 is
            padding wherever it stands. States have B rows: a row's first sequence starts from its
            initial state, and its last gives the final one.
        normalize_qk: Whether to apply `x · rsqrt(Σx² + 1e-6)` to q and k first.
        a_log: With it, g is raw, and the log of the decay is `−exp(a_log)·softplus(g + dt_bias)`.
        dt_bias: Added to raw gates. It has the shape of one token's g.
        lower_bound: A negative number, with which the log of the decay is instead
            `lower_bound·sigmoid(exp(a_log)·(g + dt_bias))`.
        state_layout: The order of a state's last two axes. `"vk"` is that of vLLM and SGLang.
            With `"resumable"` a state is `[Hv, R]`, and also holds the tokens since the last
            multiple of 64. That needs `batch_invariant`, whose bits it keeps for any split.
        state_indices: The slot that gets each sequence's last state. `initial_state` is then a
            pool of P states, which is returned in its own dtype and has no gradient. A negative
            slot marks a padding row, which gives 0 and writes nothing. A slot past the pool, or one
            that is written twice, raises; if it is traced or on a GPU, its sequences give NaN and
            write nothing. Resumable states may have a slot for each of up to 64 tokens.
        start_indices: The slot that each sequence starts from; `state_indices` by default. A
            negative one is a zero state. No other sequence of the call may write it.
        snapshot_at: After so many of a sequence's tokens in this call, a positive multiple of 64,
            its state also goes to the slot in `snapshot_indices`.
        snapshot_indices: A negative slot takes no snapshot.
        chunk_size: 16, 32 or 64: the most tokens in a chunk. It changes only the speed and the
            rounding.
        batch_invariant: Whether a token's results must have the same bits in any batch, packing
            and padding, whatever follows it, and in calls that are split at multiples of 64. It
            takes a kernel even on a CPU, and goes with no tree.
        implementation: `"mosaic"` (Hopper, for common 16-bit heads), `"triton"`, `"xla"`, or None
            for the first of these that fits the device.

    Returns:
        The output in v's dtype, and the final states in float32, the pool, or None.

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
    tokens = Tokens(q, k, v, g, beta, a_log, dt_bias)
    indices = SlotIndices(state_indices, start_indices, snapshot_at, snapshot_indices)
    return run_rule(
        chunk_rule,
        _in_pool,
        Arguments(tokens, initial_state, cu_seqlens, indices, parents),
        segment_ids=segment_ids,
        implementation=implementation,
        scale=scale,
        normalize_qk=normalize_qk,
        lower_bound=lower_bound,
        state_layout=state_layout,
        final_state=output_final_state,
        chunk=int(chunk_size),
        invariant=bool(batch_invariant),
        resumable=state_layout == "resumable",
    )


_PASSES = {
    "xla": Passes(xla.forward, xla.backward, xla_obstacle),
    "triton": Passes(
        partial(passes.forward, "triton"), partial(passes.backward, "triton"), triton_obstacle
    ),
    "mosaic": Passes(
        partial(passes.forward, "hopper"), partial(passes.backward, "hopper"), mosaic_obstacle
    ),
}
_POOL_INPUTS = f"{INPUTS} state_indices start_indices snapshot_at snapshot_indices"
chunk_rule = RuleOp(chunk_gated_delta_rule, f"{INPUTS} parents", _PASSES)
_in_pool = RuleOp(chunk_gated_delta_rule, _POOL_INPUTS, _PASSES, suffix="_in_pool")
