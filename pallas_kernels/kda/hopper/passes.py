"""The Mosaic kernels' part of the forward and the backward pass."""

from typing import Any

from jax import Array

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.stored import Stored
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.backward import Ends
from pallas_kernels.delta_rule.common.edges import Edges
from pallas_kernels.delta_rule.common.settings import Settings, Split, choose_channel_split, lay_out
from pallas_kernels.delta_rule.triton.scan import Written, Yield, scan_both_ways
from pallas_kernels.delta_rule.triton.summary import summarize_edge
from pallas_kernels.kda.hopper.gradients import gradients
from pallas_kernels.kda.hopper.prepare import prepare
from pallas_kernels.kda.hopper.scan import scan
from pallas_kernels.kda.steps import ChannelOperands
from pallas_kernels.mosaic.tiles import SIDE


def scan_outputs(
    rows: Rows, tokens: Tokens, edges: Edges, out: Any, **options: Any
) -> tuple[Array, Stored]:
    stored, written = scan(Yield.OUTPUT, *_prepare(rows, tokens, options), edges, Written(out))
    return written.tokens, stored


def differentiate(
    rows: Rows, tokens: Tokens, d_out: Array, ends: Ends, **options: Any
) -> tuple[Tokens, Stored]:
    settings, *_ = prepared = _prepare(rows, tokens, options)
    # E is bfloat16 in an array of dO's dtype, since the two pass through one tile.
    results, stored = scan_both_ways(*prepared, d_out, ends, scan, d_out.dtype)
    return gradients(settings, rows, options["card"], tokens, results), stored


def summarize(rows: Rows, tokens: Tokens, *, reverse: bool, **options: Any) -> tuple[Array, Array]:
    settings, _, _, operands = _prepare(rows, tokens, options)
    return summarize_edge(settings, rows, operands, reverse=reverse)


def _prepare(
    rows: Rows, tokens: Tokens, options: Any
) -> tuple[Settings, Rows, Split, ChannelOperands]:
    settings, _, split = lay_out(rows, tokens, choose_channel_split, **options | {"chunk": SIDE})
    prepared = prepare(settings, rows, options["card"], tokens)
    return settings, rows, split, ChannelOperands(tokens.v, prepared)
