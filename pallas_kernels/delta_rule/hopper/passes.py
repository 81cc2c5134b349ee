"""The forward and the backward pass, with the arguments and results of `triton/passes.py`."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.stored import Stored
from pallas_kernels.delta_rule.common import routing
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.backward import Ends
from pallas_kernels.delta_rule.common.backward import backward as _backward
from pallas_kernels.delta_rule.common.chunks import States
from pallas_kernels.delta_rule.common.edges import Edges
from pallas_kernels.delta_rule.common.settings import Settings, Split, choose_fused_split, lay_out
from pallas_kernels.delta_rule.hopper.errors import Errors
from pallas_kernels.delta_rule.hopper.gradient_feed import FeedSources
from pallas_kernels.delta_rule.hopper.gradients import gradients
from pallas_kernels.delta_rule.hopper.pipeline import RuleInputs
from pallas_kernels.delta_rule.hopper.scan import scan
from pallas_kernels.delta_rule.triton.scan import Written, Yield
from pallas_kernels.kda.hopper import passes as kda
from pallas_kernels.mosaic.tiles import SIDE
from pallas_kernels.runtime.launch import Output


def _scan(
    rows: Rows, tokens: Tokens, edges: Edges, out: Any, **options: Any
) -> tuple[Array, Stored]:
    if tokens.has_channel_gates:
        return kda.scan_outputs(rows, tokens, edges, out, **options)
    layout = _lay_out(rows, tokens, options)
    stored, written = scan(Yield.OUTPUT, *layout, RuleInputs(*tokens[:5]), edges, Written(out))
    return written.tokens, stored


def _differentiate(
    rows: Rows, tokens: Tokens, d_out: Array, ends: Ends, **options: Any
) -> tuple[Tokens, Stored]:
    if tokens.has_channel_gates:
        return kda.differentiate(rows, tokens, d_out, ends, **options)
    settings, _, _ = layout = _lay_out(rows, tokens, options)
    inputs = RuleInputs(*tokens[:5])

    def states_for(edges: Edges) -> States:
        return States.outputs(settings, len(d_out), edges.stored.initial)

    flags = Output(inputs.g.shape, jnp.float32)
    written = Written(Errors.outputs(settings, inputs.k), states_for(ends.forward), flags)
    _, (errors, states, crowded) = scan(Yield.ERRORS, *layout, inputs, ends.forward, written)
    inputs, written = (
        inputs._replace(v=d_out),
        Written(Output.like(d_out), states_for(ends.reverse)),
    )
    stored, (dv, d_states, _) = scan(Yield.VALUE_GRADIENT, *layout, inputs, ends.reverse, written)
    assert states is not None and d_states is not None
    sources = FeedSources(inputs, dv, states, d_states, crowded)
    dq, dk, dg, d_beta = gradients(settings, rows, options["card"], sources, errors)
    return Tokens(dq, dk, dv, dg, d_beta), stored


def _lay_out(rows: Rows, tokens: Tokens, options: Any) -> tuple[Settings, Rows, Split]:
    return lay_out(rows, tokens, choose_fused_split, **options | {"chunk": SIDE})


forward = partial(routing.forward, _scan)
backward = partial(_backward, _differentiate)
