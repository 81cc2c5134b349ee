"""The summaries of `common/cuts.py`, from the same pipeline as the scan."""

import operator
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import pick, program_index
from pallas_kernels.delta_rule.common.cuts import Cuts, Starts, Summaries
from pallas_kernels.delta_rule.common.edges import NO_STATES, Edges
from pallas_kernels.delta_rule.common.settings import Settings, Split
from pallas_kernels.delta_rule.hopper.horizon import find_reach
from pallas_kernels.delta_rule.hopper.pipeline import (
    HALVES,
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
from pallas_kernels.delta_rule.triton.join import compose, for_joining, join
from pallas_kernels.mosaic.tiles import SIDE, depth_is, zeros
from pallas_kernels.runtime.launch import Index, Ref, launch


def piece_starts(
    settings: Settings, rows: Rows, split: Split, inputs: RuleInputs, edges: Edges, *, reverse: bool
) -> Starts | None:
    if split.piece >= rows.length:
        return None
    cuts = Cuts.of(rows, split.piece, inputs.v, reverse=reverse, in_parts=True)
    return join(settings, rows, cuts, *_summarize(settings, rows, cuts, inputs, edges), edges)


def summarize_edge(
    settings: Settings, rows: Rows, inputs: RuleInputs, *, reverse: bool
) -> tuple[Array, Array]:
    cuts = Cuts.of(rows, rows.length, inputs.v, reverse=reverse, in_parts=True)
    return compose(settings, cuts, *_summarize(settings, rows, cuts, inputs, NO_STATES))


def _summarize(
    settings: Settings, rows: Rows, cuts: Cuts, inputs: RuleInputs, edges: Edges
) -> tuple[Array, Summaries]:
    reach = find_reach(settings, rows, cuts, inputs)
    *_, summaries = launch(
        _delta_rule_fused_summary,
        *(settings, rows.for_mosaic(), cuts),
        inputs if cuts.reverse else inputs._replace(q=None),
        *(reach, edges.for_reading(), Summaries.outputs(settings, cuts, edges)),
        programs=settings.value_heads * cuts.total * (settings.wide_blocks + 1) * cuts.parts,
        warps=WARPS,
        mosaic=True,
    )
    return reach, summaries


def _delta_rule_fused_summary(
    settings: Settings,
    rows: Rows,
    cuts: Cuts,
    inputs: RuleInputs,
    reach_ref: Ref,
    edges: Edges,
    out: Summaries,
) -> None:
    """A program finds M or a block of S₀ of one part. The parts nearest to the cuts come first."""
    head, index, kind, distance = program_index(
        settings.value_heads,
        cuts.total,
        settings.wide_blocks + 1,
        program=lax.axis_index("program"),
    )
    finds_m, reach, near = (
        kind == settings.wide_blocks,
        reach_ref[index, head],
        distance * cuts.part,
    )
    far = jnp.minimum(jnp.minimum(reach, cuts.piece), near + cuts.part)

    def locate(sequence: Sequence, cut: Index) -> tuple[Index, ...]:
        """The part's tokens, and the number of the sequence if they are its first, or −1."""
        length, is_first = cuts.before(sequence, cut)
        bounds = (cut + near, cut + far) if cuts.reverse else (cut - far, cut - near)
        return *bounds, pick(is_first & (far == length), sequence.number, -1)

    nothing = jnp.int32(0), jnp.int32(0), jnp.int32(-1)
    begin, stop, opened = lax.cond(
        (near < far) & (~finds_m | cuts.links(reach, distance)),
        lambda: cuts.visit(rows, index, locate, nothing),
        lambda: nothing,
    )
    tokens, part = Range(begin, stop, lambda _: stop, cuts.reverse), (index + 1) * cuts.parts - 1

    def run(shared: Shared, half: Index) -> None:
        tile = half if settings.wide_blocks == 1 else pick(finds_m, 0, 2 * kind) + half
        scanner = Scanner(settings, shared, tokens, head, half, tile, inputs, has_values=~finds_m)

        def blank() -> State:
            diagonal = (depth_is(operator.eq, (i - half) * SIDE) for i in HALVES)
            return [jnp.where(x, finds_m.astype(jnp.float32), zeros()) for x in diagonal]

        def enter(_: ChunkPlace) -> State:
            if edges.stored.source is None:
                return blank()
            return lax.cond(opened >= 0, lambda: scanner.first_state(edges, opened), blank)

        def leave(_: ChunkPlace, state: State) -> None:
            def write(ref: Ref, place: Index) -> None:
                is_m = ref is out.transitions
                tiles = [for_joining(settings, x) for x in state] if is_m else state
                scanner.write(scanner.transposed(ref, place), tiles)

            places = [(out.transitions, part - distance), (out.states, index)]
            places += [(out.others, part - distance)] * cuts.has_parts
            writes = [partial(write, *x) for x in places]
            lax.switch(pick(finds_m, 0, pick(distance == 0, 1, 2)), writes)

        scanner.run(enter, leave)

    prepare = partial(prepare_range, settings, inputs, tokens, head, None)
    pl.when(begin < stop)(lambda: run_roles(Shared.allocate(inputs), run, prepare))
