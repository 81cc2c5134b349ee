"""The forward and the backward pass, with the arguments and results of `triton/passes.py`."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.stored import Stored
from pallas_kernels.delta_rule.common import routing
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.backward import Ends
from pallas_kernels.delta_rule.common.backward import backward as _backward
from pallas_kernels.delta_rule.common.chunks import States
from pallas_kernels.delta_rule.common.cuts import summarize_rows
from pallas_kernels.delta_rule.common.edges import Edges
from pallas_kernels.delta_rule.common.settings import (
    Settings,
    Split,
    choose_fused_split,
    choose_reverse_split,
    lay_out,
)
from pallas_kernels.delta_rule.hopper.errors import Errors
from pallas_kernels.delta_rule.hopper.gradient_feed import FeedSources
from pallas_kernels.delta_rule.hopper.gradients import gradients
from pallas_kernels.delta_rule.hopper.pipeline import RuleInputs
from pallas_kernels.delta_rule.hopper.program import Scan
from pallas_kernels.delta_rule.hopper.scan import scan_both_ways, scan_outputs
from pallas_kernels.delta_rule.hopper.summary import piece_starts, summarize_edge
from pallas_kernels.delta_rule.triton.scan import Written, Yield
from pallas_kernels.kda.hopper import passes as kda
from pallas_kernels.mosaic.tiles import SIDE
from pallas_kernels.runtime.launch import Output


def _scan(
    rows: Rows, tokens: Tokens, edges: Edges, out: Any, **options: Any
) -> tuple[Array, Stored]:
    if tokens.has_channel_gates:
        out, stored = kda.scan_outputs(rows, tokens, edges, out, **options)
    else:
        settings, *_ = layout = _lay_out(rows, tokens, options)
        inputs = RuleInputs(*tokens[:5])
        scan = _plan(Yield.OUTPUT, *layout, inputs, edges, Written(out))
        scan = scan_outputs(settings, rows, inputs, scan)
        out, stored = scan.written.tokens, scan.edges.stored
    # Where a `lax.scan` also stacks the output, XLA would run the kernel again instead of copying.
    return lax.optimization_barrier(out), stored


def _differentiate(
    rows: Rows, tokens: Tokens, d_out: Array, ends: Ends, **options: Any
) -> tuple[Tokens, Stored]:
    if tokens.has_channel_gates:
        return kda.differentiate(rows, tokens, d_out, ends, **options)
    settings, *_ = layout = _lay_out(rows, tokens, options)
    inputs = RuleInputs(*tokens[:5])

    def states_for(edges: Edges) -> States:
        return States.outputs(settings, len(d_out), edges.stored.initial)

    flags = Output(inputs.g.shape, jnp.float32)
    written = Written(Errors.outputs(settings, inputs.k), states_for(ends.forward), flags)
    forward = _plan(Yield.ERRORS, *layout, inputs, ends.forward, written)
    written, sources = (
        Written(Output.like(d_out), states_for(ends.reverse)),
        inputs._replace(v=d_out),
    )
    layout = _lay_out(rows, tokens, options, choose_reverse_split)
    reverse = _plan(Yield.VALUE_GRADIENT, *layout, sources, ends.reverse, written)
    reverse, forward = scan_both_ways(settings, rows, inputs, d_out, reverse, forward)
    (errors, states, crowded), (dv, d_states, _) = forward.written, reverse.written
    assert states is not None and d_states is not None
    feed = FeedSources(sources, dv, states, d_states, crowded)
    dq, dk, dg, d_beta = gradients(settings, rows, options["card"], feed, errors)
    return Tokens(dq, dk, dv, dg, d_beta), reverse.edges.stored


def _summarize(rows: Rows, tokens: Tokens, *, reverse: bool, **options: Any) -> tuple[Array, Array]:
    if tokens.has_channel_gates:
        return kda.summarize(rows, tokens, reverse=reverse, **options)
    settings, *_ = _lay_out(rows, tokens, options)
    return summarize_edge(settings, rows, RuleInputs(*tokens[:5]), reverse=reverse)


def _plan(
    what: Yield,
    settings: Settings,
    rows: Rows,
    split: Split,
    inputs: RuleInputs,
    edges: Edges,
    written: Written,
) -> Scan:
    """Finds the states that a scan's pieces start from."""
    starts = piece_starts(settings, rows, split, inputs, edges, reverse=what.in_reverse)
    return Scan(what, len(inputs.k) // rows.length, split, starts, edges, written)


def _lay_out(
    rows: Rows, tokens: Tokens, options: Any, choose: Any = choose_fused_split
) -> tuple[Settings, Rows, Split]:
    return lay_out(rows, tokens, choose, **options | {"chunk": SIDE})


forward = partial(routing.forward, _scan)
backward = partial(_backward, _differentiate)
summarize = partial(summarize_rows, _summarize)
