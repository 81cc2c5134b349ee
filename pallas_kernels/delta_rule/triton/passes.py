"""The delta rule's forward and backward pass on the Triton kernels.

Arrays come as `[B, T, ...]`, offsets as `[B, N + 1]` and states as `[B, N, Hv, K, V]`.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.sequences import flatten, unflatten
from pallas_kernels.delta_rule.common.chunks import States
from pallas_kernels.delta_rule.common.settings import lay_out
from pallas_kernels.delta_rule.triton.gradients import Gradients, Sources, gradients
from pallas_kernels.delta_rule.triton.pieces import piece_starts
from pallas_kernels.delta_rule.triton.prepare import prepare
from pallas_kernels.delta_rule.triton.scan import Written, Yield, scan
from pallas_kernels.delta_rule.triton.steps import Operands
from pallas_kernels.runtime.launch import Output


def forward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None,
    offsets: Array | None,
    *,
    final_state: bool,
    **options: Any,
) -> tuple[Array, Array | None]:
    """The output, and the final state if asked for."""
    settings, rows, _ = layout = lay_out(k, v, offsets, **options)
    batch = v.shape[0]
    q, k, v, g, beta, state = flatten(q, k, v, g, beta, state)
    operands = Operands(q, k, v, prepare(settings, rows, q, k, g, beta))
    starts = piece_starts(*layout, operands, state, reverse=False)
    state_shape = (batch * rows.count, v.shape[1], k.shape[2], v.shape[2])
    last = Output(state_shape, jnp.float32) if final_state else None
    written = scan(Yield.OUTPUT, *layout, operands, starts, Written(Output.like(v), last, None))
    return unflatten(batch, written.tokens, written.last)


def backward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None,
    offsets: Array | None,
    d_out: Array,
    d_final: Array | None,
    *,
    final_state: bool,
    **options: Any,
) -> tuple[Array | None, ...]:
    """The gradients of q, k, v, g, beta and the initial state."""
    settings, rows, _ = layout = lay_out(k, v, offsets, **options)
    batch = v.shape[0]
    q, k, v, g, beta, state, d_out, d_final = flatten(q, k, v, g, beta, state, d_out, d_final)
    tokens, prepared = v.shape[0], prepare(settings, rows, q, k, g, beta)

    operands = Operands(q, k, v, prepared)
    errors, _, states, _ = scan(
        Yield.ERRORS,
        *layout,
        operands,
        piece_starts(*layout, operands, state, reverse=False),
        Written(
            Output(v.shape, settings.product.dtype), None, States.outputs(settings, tokens, state)
        ),
    )
    operands = Operands(q, k, d_out, prepared)
    dv, d_state, d_states, _ = scan(
        Yield.VALUE_GRADIENT,
        *layout,
        operands,
        piece_starts(*layout, operands, d_final, reverse=True),
        Written(
            Output.like(v),
            None if state is None else Output.like(state),
            States.outputs(settings, tokens, d_final),
        ),
    )
    assert states is not None and d_states is not None
    dq, dk, dg, d_beta = gradients(
        settings,
        rows,
        Sources(q, k, g, prepared.factors, errors, d_out, dv, states, d_states),
        Gradients(*map(Output.like, (q, k, g, beta))),
    )
    return unflatten(batch, dq, dk, dv, dg, d_beta, d_state)
