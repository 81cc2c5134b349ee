"""The delta rule's forward and backward pass on the Triton kernels."""

from functools import partial
from typing import Any

from jax import Array

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.stored import Stored
from pallas_kernels.delta_rule.common import routing
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.backward import Ends
from pallas_kernels.delta_rule.common.backward import backward as _backward
from pallas_kernels.delta_rule.common.edges import Edges
from pallas_kernels.delta_rule.common.settings import lay_out
from pallas_kernels.delta_rule.triton.gradients import Gradients, Sources, gradients
from pallas_kernels.delta_rule.triton.prepare import prepare
from pallas_kernels.delta_rule.triton.scan import Written, Yield, scan, scan_both_ways
from pallas_kernels.delta_rule.triton.steps import Operands
from pallas_kernels.kda import passes as kda
from pallas_kernels.runtime.launch import Output


def _scan_outputs(
    rows: Rows, tokens: Tokens, edges: Edges, out: Any, **options: Any
) -> tuple[Array, Stored]:
    if tokens.has_channel_gates:
        return kda.scan_outputs(rows, tokens, edges, out, **options)
    settings, _, _ = layout = lay_out(rows, tokens, **options)
    operands = Operands(tokens.q, tokens.k, tokens.v, prepare(settings, rows, tokens))
    stored, written = scan(Yield.OUTPUT, *layout, operands, edges, Written(out))
    return written.tokens, stored


def _differentiate(
    rows: Rows, tokens: Tokens, d_out: Array, ends: Ends, **options: Any
) -> tuple[Tokens, Stored]:
    if tokens.has_channel_gates:
        return kda.differentiate(rows, tokens, d_out, ends, **options)
    settings, _, _ = layout = lay_out(rows, tokens, **options)
    (q, k, v, g, beta, *_), prepared = tokens, prepare(settings, rows, tokens)
    results, stored = scan_both_ways(*layout, Operands(q, k, v, prepared), d_out, ends)
    dq, dk, dg, d_beta = gradients(
        *(settings, rows, Sources(q, k, g, prepared.factors, *results)),
        Gradients(*map(Output.like, (q, k, g, beta))),
    )
    return Tokens(dq, dk, results.d_values, dg, d_beta), stored


forward = partial(routing.forward, _scan_outputs)
backward = partial(_backward, _differentiate)
