"""The affine map `S ↦ M S + S₀` that a device's shard of a row applies to the state.

It is the summary of the sequence that holds the row's last token. In reverse it is that of the
state's gradient, for the sequence that holds the first, and v stands for dO. If that token is
padding, M is the identity and S₀ is 0.
"""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax import Array

from pallas_kernels.delta_rule import passes
from pallas_kernels.delta_rule.common.arguments import Arguments, Options
from q7x2_jax._core.checks import Spec
from q7x2_jax._core.dispatch import Passes
from q7x2_jax._ops.delta_rule import xla
from q7x2_jax._ops.delta_rule.chunked import chunk_gated_delta_rule
from q7x2_jax._ops.delta_rule.op import RuleOp, mosaic_obstacle, triton_obstacle

_triton_obstacle = partial(triton_obstacle, largest_key=128)  # A larger M overfills shared memory.


def _specs(call: Arguments, options: Options) -> list[Spec]:
    (batch, _, heads, value_size), key_size = call.tokens.v.shape, call.tokens.k.shape[3]
    return [Spec((batch, heads, key_size, x), jnp.float32) for x in (value_size, key_size)]


def _in_xla(call: Arguments, options: Options) -> list[Array]:
    """Runs the rule with M as further columns of the state, whose values are 0."""
    v, offsets, key_size = call.tokens.v, call.offsets, call.tokens.k.shape[3]
    batch, length, heads, size = v.shape
    v = jnp.pad(v, ((0, 0), (0, 0), (0, 0), (0, key_size)))
    state = jnp.eye(key_size, size + key_size, size, dtype=jnp.float32)
    state = jnp.broadcast_to(state, (batch, 1, heads, *state.shape))
    if offsets is not None:
        token = 0 if options.reverse else length - 1
        holds = (offsets[:, :-1] <= token) & (token < offsets[:, 1:])
        bounds = (jnp.where(holds, x, 0).max(axis=1) for x in (offsets[:, :-1], offsets[:, 1:]))
        offsets = jnp.stack(list(bounds), axis=1)
    call = Arguments(call.tokens._replace(v=v), state, offsets)
    if options.reverse:
        found = xla.backward(call, options, v, state).state
    else:
        _, found = xla.forward(call, replace(options, final_state=True))
    return jnp.split(found[:, 0], [size], axis=3)


summarize_shard = RuleOp(
    chunk_gated_delta_rule,
    "q k v g beta cu_seqlens",
    {
        "xla": Passes(_in_xla),
        "triton": Passes(partial(passes.summarize, "triton"), obstacle=_triton_obstacle),
        "mosaic": Passes(partial(passes.summarize, "hopper"), obstacle=mosaic_obstacle),
    },
    _specs,
    outputs=["b h k v", "b h k k"],
    suffix="_summary",
    has_gradient=False,
)
