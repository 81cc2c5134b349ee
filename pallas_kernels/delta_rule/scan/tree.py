"""Chains the summaries of a prefix tree's nodes into the states that they start from.

A node starts from the state that leaves its parent. In reverse it starts from the sum of what
leaves its children. The same walk reads the caller's states and writes the results, so the scans
after it do neither. A program takes a block of one head's columns through a row's nodes.
"""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.state_buffers import StateBuffers
from pallas_kernels.common.tiles import (
    block,
    ceil_div,
    load,
    pick,
    program_index,
    store,
    sync_threads,
)
from pallas_kernels.delta_rule.common.states import StateIO, StateTile
from pallas_kernels.delta_rule.scan.nodes import Need, Nodes
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.delta_rule.scan.splits import Summaries
from pallas_kernels.runtime.launch import Index, InPlace, Output, Ref, launch
from pallas_kernels.runtime.residuals import residual

_WIDTH = 16
_DEPTH = 32  # Rows of Mᵀ in a matmul. All of them would not fit the shared memory at K = 256.


def join_tree(
    problem: Problem, summaries: Summaries, state_io: StateIO
) -> tuple[StateIO, StateBuffers]:
    """The states that the scan starts from, and the caller's buffers with the results."""
    settings = replace(problem.settings, width=min(problem.settings.width, _WIDTH))
    *_, state_io, starts = launch(
        _delta_rule_tree_join,
        settings,
        problem.rows,
        problem.nodes,
        summaries._replace(states=InPlace(summaries.states)),
        state_io,
        Output.like(summaries.states),
        programs=settings.value_blocks * settings.value_heads * problem.batch,
    )
    starts = starts if summaries.points.reverse else residual("starts", starts)
    order = replace(state_io.order, values_first=True)
    return StateIO(order, StateBuffers(starts.reshape(len(starts), -1))), state_io.buffers


def _delta_rule_tree_join(
    settings: Settings, rows: Rows, nodes: Nodes, summaries: Summaries, io: StateIO, starts: Ref
) -> None:
    number, head, row = program_index(settings.value_blocks, settings.value_heads)
    columns, keys, first = settings.values(number), settings.keys, row * rows.count
    tile, depth = StateTile(io.order, head, keys, columns, transposed=True), min(keys.size, _DEPTH)

    def read(ref: Ref, node: Index, where: Array | bool = True) -> Array:
        return load(ref, jnp.maximum(node, 0), head, columns, keys, where=where & (node >= 0))

    def write(ref: Ref, node: Index, state: Array) -> None:
        store(ref, jnp.maximum(node, 0), head, columns, keys, value=state, where=node >= 0)
        sync_threads()

    def given(sequence: Index) -> Array:
        return io.first(tile, jnp.maximum(sequence, 0), where=sequence >= 0)

    def hand_back(sequence: Index, state: Array) -> None:
        if io.buffers.final is not None:
            state = rows.nan_if_refused(row, state)
            tile.write(io.buffers.final, jnp.maximum(sequence, 0), state, where=sequence >= 0)

    def leaving(node: Index) -> Array:
        """A path may have hundreds of links, so they keep float32's precision."""

        def carry(i: Array, state: Array) -> Array:
            some = block(i, depth, settings.key_size)
            transition = load(summaries.transitions, node, head, some, keys)
            return state + Matmul.TF32X3(load(starts, node, head, columns, some), transition)

        length, lookback = rows.length_of(node), summaries.lookback[node, head]
        own = read(summaries.states, node, length > 0) + read(starts, node, length == 0)
        steps = pick(lookback > length, ceil_div(settings.key_size, depth), 0)
        return lax.fori_loop(0, steps, carry, own)

    def descend(node: Index) -> None:
        parent = nodes.parents[node]
        state = given(pick(parent < 0, nodes.opens[node], -1)) + read(summaries.states, parent)
        write(starts, node, state)

        @pl.when(nodes.forward[node] != Need.NOTHING.value)
        def _() -> None:
            state = leaving(node)
            sync_threads()
            write(summaries.states, node, state)
            hand_back(nodes.closes[node], state)

    def ascend(node: Index) -> None:
        @pl.when(nodes.reverse[node] != Need.NOTHING.value)
        def _() -> None:
            parent, state = nodes.parents[node], leaving(node)
            total = read(starts, parent) + state
            sync_threads()
            write(starts, parent, total)
            hand_back(nodes.opens[node], jnp.where(parent < 0, state, 0.0))

    count, needs = rows.count, nodes.reverse if summaries.points.reverse else nodes.forward
    if io.buffers.source is None and io.buffers.final is None:  # Empty nodes at the end are idle.
        count = rows.sequence_at(row, rows.extent(row)[1] - 1).number - first + 1

    def each_node(visit: Callable[[Index], None], *, backwards: bool = False) -> None:
        @pl.loop(0, count)
        def _(i: Array) -> None:
            node = first + (count - 1 - i if backwards else i)
            is_idle = (rows.length_of(node) == 0) & (needs[node] == Need.NOTHING.value)
            pl.when(~is_idle)(lambda: visit(node))

    if summaries.points.reverse:
        each_node(lambda node: write(starts, node, given(nodes.closes[node])))
        each_node(ascend, backwards=True)
    else:
        each_node(descend)
