"""The summaries of `triton/pieces.py`, from the same pipeline as the scan."""

import operator
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import div, program_index
from pallas_kernels.delta_rule.common.settings import Settings, Split
from pallas_kernels.delta_rule.hopper.horizon import delta_rule_horizon
from pallas_kernels.delta_rule.hopper.pipeline import (
    HALVES,
    HEAD,
    WARPS,
    ChunkPlace,
    Range,
    RuleInputs,
    Shared,
    run_roles,
)
from pallas_kernels.delta_rule.hopper.prepare import prepare_range
from pallas_kernels.delta_rule.hopper.scanner import Scanner
from pallas_kernels.delta_rule.hopper.steps import State
from pallas_kernels.delta_rule.triton.pieces import Summaries, cuts_in_row, join, with_cut
from pallas_kernels.delta_rule.triton.scan import Starts
from pallas_kernels.mosaic.tiles import SIDE, depth_is, zeros
from pallas_kernels.runtime.launch import Index, Output, Ref, launch


def piece_starts(
    settings: Settings,
    rows: Rows,
    split: Split,
    inputs: RuleInputs,
    given: Array | None,
    *,
    reverse: bool,
) -> Starts:
    """The states that a scan's pieces start from, given those that its sequences start from."""
    if split.piece >= rows.length:
        return Starts(given, None)
    (tokens, heads, _), piece = inputs.v.shape, split.piece
    batch = tokens // rows.length
    places = heads * cuts_in_row(rows, piece) * batch
    numbers = Output((tokens // piece + 1, heads), jnp.int32)
    states = Output((*numbers.shape, HEAD, HEAD), jnp.float32)
    *_, reach, forgets = launch(
        delta_rule_horizon,
        *(reverse, settings, rows, piece, (inputs.k, inputs.g, inputs.beta), numbers, numbers),
        programs=places,
        warps=16,
    )
    *_, summaries = launch(
        _delta_rule_fused_summary,
        *(reverse, settings, rows.for_mosaic(), piece, places),
        inputs if reverse else inputs._replace(q=None),
        reach,
        Summaries(states, states, forgets),
        programs=2 * places,
        warps=WARPS,
        mosaic=True,
    )
    return join(settings, rows, piece, batch, summaries, given, reverse=reverse)


def _delta_rule_fused_summary(
    reverse: bool,
    settings: Settings,
    rows: Rows,
    piece: Index,
    places: Index,
    inputs: RuleInputs,
    reach_ref: Ref,
    out: Summaries,
) -> None:
    """The first half of the programs compute S₀, and the second half M."""
    place, kind = program_index(places, program=lax.axis_index("program"))
    head, number, row = program_index(settings.value_heads, cuts_in_row(rows, piece), program=place)
    finds_m = kind == 1

    def find_reach(_: Sequence, cut: Index) -> tuple[Index, Index]:
        is_idle = finds_m & (out.forgets[div(cut, piece), head] == 1)
        return cut, jnp.where(is_idle, 0, reach_ref[div(cut, piece), head])

    cut, reach = with_cut(rows, row, number, piece, find_reach, otherwise=(jnp.int32(0),) * 2)
    begin, stop = (cut, cut + reach) if reverse else (cut - reach, cut)
    tokens, slot = Range(begin, stop, lambda _: stop, reverse), div(cut, piece)

    def run(shared: Shared, half: Index) -> None:
        scanner = Scanner(settings, shared, tokens, head, half, inputs, has_values=~finds_m)

        def enter(_: ChunkPlace) -> State:
            diagonal = (depth_is(operator.eq, (i - half) * SIDE) for i in HALVES)
            return [jnp.where(x, finds_m.astype(jnp.float32), zeros()) for x in diagonal]

        def leave(_: ChunkPlace, state: State) -> None:
            lax.cond(
                finds_m,
                lambda: scanner.write(state, out.transition, slot, keys_first=True),
                lambda: scanner.write(state, out.offset, slot, keys_first=False),
            )

        scanner.run(enter, leave)

    run_roles(inputs, run, partial(prepare_range, settings, inputs, tokens, head, None))
