"""The ops between a layer's projections, one after another: convolutions, gates, rule and norm."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.mixer_step import MixerInputs, MixerOptions
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import Memory, Mixer, Ops, StatefulOp
from q7x2_jax._ops.common.pool import pool_arguments
from q7x2_jax._ops.conv.op import causal_conv1d, conv_in_grouped_pool
from q7x2_jax._ops.delta_rule.chunked import chunk_gated_delta_rule
from q7x2_jax._ops.delta_rule.recurrent import recurrent_gated_delta_rule
from q7x2_jax._ops.gated_norm.op import gated_rmsnorm
from q7x2_jax._ops.gating.op import gdn_gates


class Mixed(NamedTuple):
    """The `[B, T, Hv, V]` output, and the next states if there were any."""

    y: Array
    conv: Array | None
    recurrent: Array | None


class _Mixer(Mixer[Array]):
    OPS = Ops(gdn_gates, chunk_gated_delta_rule, recurrent_gated_delta_rule)

    def float_sigmoid(self, x: Array) -> Array:
        return jax.nn.sigmoid(x.astype(jnp.float32))


def mix(
    inputs: MixerInputs,
    memory: Memory,
    options: MixerOptions,
    implementation: Implementation | None,
    *,
    convolve: StatefulOp = causal_conv1d,
    rule: StatefulOp | None = None,
    batch_invariant: bool = False,
) -> Mixed:
    """`convolve` and `rule` stand in for the ops."""
    sizes, gates = (options.key_size, inputs.z.shape[3]), (inputs.a_log, inputs.dt_bias)
    scale, bound = options.beta_scale, options.lower_bound
    mixer = _Mixer(*sizes, *gates, implementation, scale, bound, batch_invariant)
    others = mixer.others
    qkv, conv = _convolve(partial(convolve, implementation=others), inputs, memory, others)
    out, state = mixer.rule(mixer.tokens(qkv, inputs.b, inputs.g), memory, op=rule)
    norm: dict[str, Any] = {"eps": options.eps, "activation": options.activation}
    y = gated_rmsnorm(out, inputs.z, inputs.norm_weight, implementation=others, **norm)
    return Mixed(y, conv, state)


def _convolve(
    convolve: StatefulOp, inputs: MixerInputs, memory: Memory, implementation: Implementation | None
) -> tuple[list[Array], Array | None]:
    """The convolved q, k and v, and the next `conv` in the dtype of this one."""
    past, outputs, states, first = memory.conv, [], [], 0
    in_pool = partial(conv_in_grouped_pool, activation="silu", implementation=implementation)
    pairs = (inputs.q, inputs.q_conv), (inputs.k, inputs.k_conv), (inputs.v, inputs.v_conv)
    for x, weight in pairs:
        size = 0 if past is None else x.shape[2] // past.shape[2]
        if memory.indices is not None:
            where = pool_arguments(len(x), memory.offsets, *memory.indices)
            y, past = in_pool(x, weight, None, past, *where, parts=x.shape[2:], first=first)
        elif past is None:
            y, _ = convolve(x, weight, cu_seqlens=memory.offsets)
        else:
            part = past[..., first : first + size]
            flat = part.reshape(*part.shape[:2], x.shape[2])
            y, state = convolve(
                x, weight, initial_state=flat, output_final_state=True, cu_seqlens=memory.offsets
            )
            states.append(state.reshape(part.shape).astype(part.dtype))
        outputs.append(y)
        first += size
    return outputs, jnp.concatenate(states, axis=3) if states else past
