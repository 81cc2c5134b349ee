"""The forward and the backward pass, with the arguments and results of `triton/passes.py`."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.sequences import Rows, flatten, unflatten
from pallas_kernels.delta_rule.common.chunks import States
from pallas_kernels.delta_rule.common.settings import Settings, Split, choose_fused_split, lay_out
from pallas_kernels.delta_rule.hopper.errors import Errors
from pallas_kernels.delta_rule.hopper.gradient_feed import FeedSources
from pallas_kernels.delta_rule.hopper.gradients import gradients
from pallas_kernels.delta_rule.hopper.pipeline import HEAD, RuleInputs
from pallas_kernels.delta_rule.hopper.scan import scan
from pallas_kernels.delta_rule.triton.scan import Written, Yield
from pallas_kernels.mosaic.tiles import SIDE
from pallas_kernels.runtime.launch import Output


def forward(*arrays: Any, final_state: bool, **options: Any) -> tuple[Array, Array | None]:
    _, k, v, *_, offsets = arrays
    settings, rows, _ = layout = _lay_out(k, v, offsets, options)
    batch, inputs, (state,) = v.shape[0], RuleInputs(*flatten(*arrays[:5])), flatten(arrays[5])
    last = Output((batch * rows.count, settings.value_heads, HEAD, HEAD), jnp.float32)
    written = Written(Output.like(inputs.v), last if final_state else None, None)
    return unflatten(batch, *scan(Yield.OUTPUT, *layout, inputs, state, written)[:2])


def backward(*arrays: Any, final_state: bool, **options: Any) -> tuple[Array | None, ...]:
    _, k, v, _, _, state, offsets, d_out, d_final = arrays
    settings, rows, _ = layout = _lay_out(k, v, offsets, options)
    batch, inputs = v.shape[0], RuleInputs(*flatten(*arrays[:5]))
    state, d_out, d_final = flatten(state, d_out, d_final)
    tokens = d_out.shape[0]

    written = Written(
        Errors.outputs(settings, inputs.k),
        None,
        States.outputs(settings, tokens, state),
        Output(inputs.g.shape, jnp.float32),
    )
    errors, _, states, crowded = scan(Yield.ERRORS, *layout, inputs, state, written)
    written = Written(
        Output.like(inputs.v),
        None if state is None else Output.like(state),
        States.outputs(settings, tokens, d_final),
    )
    inputs = inputs._replace(v=d_out)
    dv, d_state, d_states, _ = scan(Yield.VALUE_GRADIENT, *layout, inputs, d_final, written)
    assert states is not None and d_states is not None
    sources = FeedSources(inputs, dv, states, d_states, crowded)
    dq, dk, dg, d_beta = gradients(settings, rows, options["card"], sources, errors)
    return unflatten(batch, dq, dk, dv, dg, d_beta, d_state)


def _lay_out(
    k: Array, v: Array, offsets: Array | None, options: Any
) -> tuple[Settings, Rows, Split]:
    return lay_out(k, v, offsets, choose_fused_split, **options | {"chunk": SIDE})
