"""The summaries of `scan/splits.py`, from the same pipeline as the scan."""

import operator
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import ceil_div, div, pick, program_index
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.states import StateIO
from pallas_kernels.delta_rule.head_gate.hopper.lookback import find_lookback
from pallas_kernels.delta_rule.head_gate.hopper.prepare import prepare_range
from pallas_kernels.delta_rule.head_gate.hopper.ring import HeadRing
from pallas_kernels.delta_rule.head_gate.hopper.steps import recurrence
from pallas_kernels.delta_rule.scan.hopper.consumer import Consumer
from pallas_kernels.delta_rule.scan.hopper.pipeline import (
    HALVES,
    WARPS,
    ChunkPlace,
    TokenRange,
    run_roles,
)
from pallas_kernels.delta_rule.scan.hopper.steps import State
from pallas_kernels.delta_rule.scan.join import for_joining
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.delta_rule.scan.splits import SplitPoints, Summaries
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.mosaic.masks import offset_is
from pallas_kernels.mosaic.tiles import zeros
from pallas_kernels.runtime.launch import Index, Ref, launch


def summarize(problem: Problem, split: int, reverse: bool, state_io: StateIO) -> Summaries:
    settings, rows, tokens = problem.settings, problem.rows, problem.tokens
    points = SplitPoints.of(problem, split, reverse=reverse, subdivide=True)
    lookback = find_lookback(settings, rows, points, tokens)
    programs = settings.value_heads * _places(rows, points) * (settings.wide_blocks + 1)
    *_, summaries, _ = launch(
        _delta_rule_fused_summary,
        settings,
        rows.for_mosaic(),
        tokens if reverse else tokens._replace(q=None),
        Summaries.outputs(settings, points, state_io)._replace(lookback=lookback),
        state_io.for_reading(),
        programs=programs * points.subsplits,
        warps=WARPS,
        mosaic=True,
    )
    return summaries


def _places(rows: Rows, points: SplitPoints) -> Index:
    """The split points. A tree may have many, so a program takes all in a partition."""
    if points.needs is None:
        return points.total
    return div(points.total, points.in_row) * ceil_div(rows.length, points.split_size)


def _subsplit_tokens(
    rows: Rows, points: SplitPoints, index: Index, distance: Index, lookback: Array, finds_m: Array
) -> tuple[TokenRange, Index]:
    """Also the number of the sequence if the tokens are its first, or −1."""
    near = distance * points.subsplit_size
    far = jnp.minimum(jnp.minimum(lookback, points.split_size), near + points.subsplit_size)

    def locate(sequence: Sequence, point: Index) -> tuple[Index, ...]:
        length, is_first = points.before(sequence, point)
        bounds = (point + near, point + far) if points.reverse else (point - far, point - near)
        return *bounds, pick(is_first & (far == length), sequence.number, -1)

    nothing = jnp.int32(0), jnp.int32(0), jnp.int32(-1)
    begin, stop, opened = lax.cond(
        (near < far) & (~finds_m | points.links(lookback, distance)),
        lambda: points.visit(rows, index, locate, nothing),
        lambda: nothing,
    )
    return TokenRange(begin, stop, lambda _: stop, points.reverse), opened


def _node_tokens(
    rows: Rows, out: Summaries, index: Index, head: Index, finds_m: Array
) -> tuple[TokenRange, Index]:
    """A split for the lookback of each node in a partition. Also the partition's row."""
    size, reverse = out.points.split_size, out.points.reverse
    partition, row = program_index(ceil_div(rows.length, size), program=index)
    (first, last), low = rows.extent(row), row * rows.length + partition * size
    stop = jnp.minimum(low + size, last)

    def wanted(position: Index) -> tuple[Index, Index, Index]:
        """The bounds of the tokens to scan, and the node's end."""
        number, start, end = rows.sequence_at(row, position)
        lookback = out.lookback[number, head]
        count = pick(finds_m & (lookback <= end - start), 0, jnp.minimum(lookback, end - start))
        return (start, start + count, end) if reverse else (end - count, end, end)

    def look(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, end, following = wanted(position := carry[0])
        is_found = jnp.maximum(position, start) < end
        return pick(is_found, jnp.maximum(position, start), following), pick(is_found, 1, 0)

    def after_skips(position: Index, stop: Index) -> Index:
        return lax.while_loop(lambda x: (x[0] < stop) & (x[1] == 0), look, (position, 0 * stop))[0]

    begin = after_skips(jnp.maximum(low, first), stop)
    return TokenRange(begin, stop, lambda x: wanted(x)[1], reverse, after_skips), row


def _delta_rule_fused_summary(
    settings: Settings, rows: Rows, inputs: Tokens, out: Summaries, state_io: StateIO
) -> None:
    """A program finds M or a block of S₀ of one subsplit. The nearest subsplits come first."""
    points = out.points
    grid = settings.value_heads, _places(rows, points), settings.wide_blocks + 1
    head, index, kind, distance = program_index(*grid, program=lax.axis_index("program"))
    finds_m = kind == settings.wide_blocks
    if points.needs is None:
        lookback = out.lookback[index, head]
        tokens, opened = _subsplit_tokens(rows, points, index, distance, lookback, finds_m)
    else:
        tokens, row = _node_tokens(rows, out, index, head, finds_m)
    subsplit = (index + 1) * points.subsplits - 1

    def run(shared: HeadRing, half: Index) -> None:
        tile = half if settings.wide_blocks == 1 else pick(finds_m, 0, 2 * kind) + half
        own = recurrence(settings, inputs, shared, half)
        consumer = Consumer(settings, own, tokens, head, half, tile, has_values=~finds_m)

        def blank() -> State:
            diagonal = (offset_is(operator.eq, (i - half) * SIDE) for i in HALVES)
            return [jnp.where(x, finds_m.astype(jnp.float32), zeros()) for x in diagonal]

        def enter(_: ChunkPlace) -> State:
            if state_io.buffers.source is None:
                return blank()
            return lax.cond(opened >= 0, lambda: consumer.first_state(state_io, opened), blank)

        def leave(split: ChunkPlace, state: State) -> None:
            def write(ref: Ref, place: Index) -> None:
                is_m = ref is out.transitions
                tiles = [for_joining(settings, points, x) for x in state] if is_m else state
                consumer.write(consumer.transposed(ref, place), tiles)

            if points.needs is None:
                places = [(out.transitions, subsplit - distance), (out.states, index)]
            else:
                node = rows.sequence_at(row, split.start).number
                places = [(out.transitions, node), (out.states, node)]
            places += [(out.others, subsplit - distance)] * points.has_subsplits
            writes = [partial(write, *x) for x in places]
            lax.switch(pick(finds_m, 0, pick(distance == 0, 1, 2)), writes)

        consumer.run(enter, leave)

    prepare = partial(prepare_range, settings, inputs, tokens, head, None)
    pl.when(tokens.begin < tokens.stop)(lambda: run_roles(HeadRing.allocate(inputs), run, prepare))
