"""The ops between a layer's projections, one after another: convolutions, gates, rule and norm."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.slots import SlotIndices
from pallas_kernels.mixer_step import MixerInputs, MixerOptions
from q7x2_jax._core.layer import is_decode_step, unless_mosaic
from q7x2_jax._core.pool_checks import by_name
from q7x2_jax._ops.common.pool import pool_arguments
from q7x2_jax._ops.conv.op import causal_conv1d, conv_in_grouped_pool
from q7x2_jax._ops.delta_rule.chunked import chunk_gated_delta_rule
from q7x2_jax._ops.delta_rule.recurrent import recurrent_gated_delta_rule
from q7x2_jax._ops.gated_norm.op import gated_rmsnorm
from q7x2_jax._ops.gating.op import gdn_gates


class Memory(NamedTuple):
    """What a call goes on from. With `indices`, the states are pools.

    Attributes:
        conv: `[sequences, W − 1, Hk, 2K + GV]`, or None.
        recurrent: `[sequences, Hv, K, V]`, or None.
        offsets: As the ops take them.
        indices: With an entry for each sequence.
    """

    conv: Any = None
    recurrent: Any = None
    offsets: Any = None
    indices: SlotIndices | None = None


def mix(
    inputs: MixerInputs,
    memory: Memory,
    options: MixerOptions,
    implementation: Any,
    *,
    convolve: Callable[..., Any] = causal_conv1d,
    rule: Any = None,
) -> tuple[Array, Array | None, Array | None]:
    """y as `[B, T, Hv, V]`, and the next states. `convolve` and `rule` stand in for the ops."""
    others, (batch, length, *_) = unless_mosaic(implementation), inputs.z.shape
    (q, k, v), conv = _convolve(partial(convolve, implementation=others), inputs, memory, others)
    gates: dict[str, Any]
    if inputs.g.ndim == 4:
        beta = options.beta_scale * jax.nn.sigmoid(inputs.b.astype(jnp.float32))
        gates = {"a_log": inputs.a_log, "dt_bias": inputs.dt_bias}
        gates |= {"g": inputs.g, "lower_bound": options.lower_bound}
    else:  # One launch serves both.
        beta, g = gdn_gates(
            *(inputs.b, inputs.g, inputs.a_log, inputs.dt_bias),
            beta_scale=options.beta_scale,
            implementation=others,
        )
        gates = {"g": g}
    if rule is None:
        rule = chunk_gated_delta_rule
        if memory.recurrent is not None and is_decode_step(length, memory.indices):
            rule, implementation = recurrent_gated_delta_rule, others
    key_size = options.key_size
    out, recurrent = rule(
        *(x.reshape(batch, length, x.shape[2] // key_size, key_size) for x in (q, k)),
        v.reshape(inputs.z.shape),
        beta=beta,
        initial_state=memory.recurrent,
        output_final_state=memory.recurrent is not None,
        cu_seqlens=memory.offsets,
        normalize_qk=True,
        implementation=implementation,
        **gates | by_name(memory.indices),
    )
    norm: dict[str, Any] = {"eps": options.eps, "activation": options.activation}
    y = gated_rmsnorm(out, inputs.z, inputs.norm_weight, implementation=others, **norm)
    return y, conv, recurrent


def _convolve(
    convolve: Callable[..., Any], inputs: MixerInputs, memory: Memory, implementation: Any
) -> tuple[list[Array], Array | None]:
    """The convolved q, k and v, and the next `conv` in the dtype of this one."""
    past, outputs, states, first = memory.conv, [], [], 0
    for x, weight in zip(inputs[:3], inputs[6:9], strict=True):
        size = 0 if past is None else x.shape[2] // past.shape[2]
        if memory.indices is not None:
            y, past = conv_in_grouped_pool(
                *(x, weight, None, past, *pool_arguments(len(x), memory.offsets, *memory.indices)),
                activation="silu",
                parts=x.shape[2:],
                first=first,
                implementation=implementation,
            )
        elif past is None:
            y, _ = convolve(x, weight, cu_seqlens=memory.offsets)
        else:
            part = past[..., first : first + size]
            y, state = convolve(
                *(x, weight),
                initial_state=part.reshape(*part.shape[:2], x.shape[2]),
                output_final_state=True,
                cu_seqlens=memory.offsets,
            )
            states.append(state.reshape(part.shape).astype(part.dtype))
        outputs.append(y)
        first += size
    return outputs, jnp.concatenate(states, axis=3) if states else past
