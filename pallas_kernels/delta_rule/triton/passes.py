"""The delta rule's passes on the Triton kernels, for both kinds of gate."""

from functools import partial
from typing import Any

from jax import Array

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.stored import Stored
from pallas_kernels.delta_rule.common import routing
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.backward import Ends
from pallas_kernels.delta_rule.common.backward import backward as _backward
from pallas_kernels.delta_rule.common.cuts import summarize_rows
from pallas_kernels.delta_rule.common.edges import Edges
from pallas_kernels.delta_rule.common.settings import Settings, Split, lay_out
from pallas_kernels.delta_rule.triton.gradients import Gradients, Sources, gradients
from pallas_kernels.delta_rule.triton.prepare import prepare
from pallas_kernels.delta_rule.triton.scan import Written, Yield, scan, scan_both_ways
from pallas_kernels.delta_rule.triton.steps import Operands
from pallas_kernels.delta_rule.triton.summary import summarize_edge
from pallas_kernels.kda.gradients import gradients as channel_gradients
from pallas_kernels.kda.prepare import prepare as prepare_channels
from pallas_kernels.kda.steps import ChannelOperands
from pallas_kernels.runtime.launch import Output


def _scan_outputs(
    rows: Rows, tokens: Tokens, edges: Edges, out: Any, **options: Any
) -> tuple[Array, Stored]:
    stored, written = scan(Yield.OUTPUT, *_prepare(rows, tokens, options), edges, Written(out))
    return written.tokens, stored


def _differentiate(
    rows: Rows, tokens: Tokens, d_out: Array, ends: Ends, **options: Any
) -> tuple[Tokens, Stored]:
    settings, _, _, operands = prepared = _prepare(rows, tokens, options)
    results, stored = scan_both_ways(*prepared, d_out, ends)
    if tokens.has_channel_gates:
        return channel_gradients(settings, rows, tokens, results), stored
    q, k, _, g, beta, *_ = tokens
    dq, dk, dg, d_beta = gradients(
        *(settings, rows, Sources(q, k, g, operands.prepared.factors, *results)),
        Gradients(*map(Output.like, (q, k, g, beta))),
    )
    return Tokens(dq, dk, results.d_values, dg, d_beta), stored


def _summarize(rows: Rows, tokens: Tokens, *, reverse: bool, **options: Any) -> tuple[Array, Array]:
    settings, _, _, operands = _prepare(rows, tokens, options)
    return summarize_edge(settings, rows, operands, reverse=reverse)


def _prepare(rows: Rows, tokens: Tokens, options: Any) -> tuple[Settings, Rows, Split, Any]:
    settings, _, _ = layout = lay_out(rows, tokens, **options)
    if tokens.has_channel_gates:
        return *layout, ChannelOperands(tokens.v, prepare_channels(settings, rows, tokens))
    return *layout, Operands(*tokens[:3], prepare(settings, rows, tokens))


forward = partial(routing.forward, _scan_outputs)
backward = partial(_backward, _differentiate)
summarize = partial(summarize_rows, _summarize)
