"""The Triton kernels' part of the forward and the backward pass."""

from typing import Any

from jax import Array

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.stored import Stored
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.backward import Ends
from pallas_kernels.delta_rule.common.edges import Edges
from pallas_kernels.delta_rule.common.settings import lay_out
from pallas_kernels.delta_rule.triton.scan import Written, Yield, scan, scan_both_ways
from pallas_kernels.kda.gradients import gradients
from pallas_kernels.kda.prepare import prepare
from pallas_kernels.kda.steps import ChannelOperands


def scan_outputs(
    rows: Rows, tokens: Tokens, edges: Edges, out: Any, **options: Any
) -> tuple[Array, Stored]:
    settings, _, _ = layout = lay_out(rows, tokens, **options)
    operands = ChannelOperands(tokens.v, prepare(settings, rows, tokens))
    stored, written = scan(Yield.OUTPUT, *layout, operands, edges, Written(out))
    return written.tokens, stored


def differentiate(
    rows: Rows, tokens: Tokens, d_out: Array, ends: Ends, **options: Any
) -> tuple[Tokens, Stored]:
    settings, _, _ = layout = lay_out(rows, tokens, **options)
    operands = ChannelOperands(tokens.v, prepare(settings, rows, tokens))
    results, stored = scan_both_ways(*layout, operands, d_out, ends)
    return gradients(settings, rows, tokens, results), stored
