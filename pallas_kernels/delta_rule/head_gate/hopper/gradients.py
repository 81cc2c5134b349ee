"""The last kernel of the backward pass: dq, dk, dg and dβ. It is memory-bound.

A program walks a partition of chunks for one key head, and sums over that head's value heads, 128
columns at a time. dg and dβ are written for each such block. Each of its two warpgroups has half of
the keys' channels, in permuted order, as the scans store the states. `gradient_step.py` has the
formulas.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, ceil_div, program_index
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.head_gate.hopper.gradient_inputs import ChunkGates, GradientInputs
from pallas_kernels.delta_rule.head_gate.hopper.gradient_step import ChunkGradients
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.hopper.errors import Errors
from pallas_kernels.delta_rule.scan.hopper.loader import Loader, WorkItem, Workspace, workspace
from pallas_kernels.delta_rule.scan.job import ScanResults
from pallas_kernels.delta_rule.scan.schedule import choose_partition_size
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.mosaic.moves import Window, fill_rows
from pallas_kernels.mosaic.registers import unhoisted
from pallas_kernels.mosaic.vectors import zero_vector
from pallas_kernels.runtime.launch import Index, InPlace, Output, launch

_Place = tuple[Sequence, Index, ChunkGates]  # A chunk, and its first head's gates.


def gradients(problem: Problem, results: ScanResults, ill_conditioned: Array) -> Tokens:
    """The problem has dO for v."""
    settings, rows, tokens, errors = problem.settings, problem.rows, problem.tokens, results.errors
    inputs = GradientInputs(
        tokens, results.d_values, results.states, results.d_states, ill_conditioned, errors.others
    )
    k, gates = tokens.k, (tokens.g, tokens.beta)
    heads, blocks = settings.key_heads * problem.batch, settings.wide_blocks
    partition = choose_partition_size(heads, rows.length, problem.card.multiprocessors)
    dq, dk = (Output.like(k) if x is None else InPlace(x) for x in (errors.first, errors.second))
    shape = len(k), settings.value_heads * blocks
    dg, d_beta = (Output(shape, x.dtype if blocks == 1 else jnp.float32) for x in gates)
    *_, out = launch(
        _delta_rule_fused_gradients,
        settings,
        rows.for_mosaic(),
        partition,
        inputs,
        Tokens(q=dq, k=dk, v=None, g=dg, beta=d_beta),
        programs=heads * ceil_div(rows.length, partition),
        warps=8,
        mosaic=True,
    )
    dg, d_beta = (
        dx.reshape(*x.shape, blocks).sum(2).astype(x.dtype) if blocks > 1 else dx
        for dx, x in zip((out.g, out.beta), gates, strict=True)
    )
    return out._replace(v=inputs.d_values, g=dg, beta=d_beta)


def _delta_rule_fused_gradients(
    settings: Settings, rows: Rows, partition_size: Index, inputs: GradientInputs, out: Tokens
) -> None:
    key_head, partition, row = program_index(
        settings.key_heads, ceil_div(rows.length, partition_size), program=lax.axis_index("program")
    )
    half, first_head = lax.axis_index("warpgroup"), key_head * settings.group
    blocks = settings.wide_blocks
    (first, begin), stop = rows.chunks_in(row, partition, partition_size, SIDE)

    def run(memory: Workspace) -> None:
        errors = Errors(out.q, out.k, inputs.other_errors)
        if settings.key_size != settings.value_size:
            errors = Errors(first=None, others=inputs.other_errors)
        results = ScanResults(
            inputs.tokens.v, errors, inputs.d_values, inputs.states, inputs.d_states
        )
        loader = Loader(results, settings.group, memory, half)

        def visit(place: _Place) -> _Place:
            sequence, position, gates = place
            later, after = rows.next_chunk(row, sequence, position, SIDE, stop)

            def following(member: Index) -> WorkItem:
                stays = member + 1 < settings.group * blocks
                *own, start = (
                    jnp.where(stays, x, y)
                    for x, y in zip((*sequence, position), (*later, after), strict=True)
                )
                member = jnp.where(stays, member + 1, 0)
                block, head = program_index(blocks, program=member) if blocks > 1 else (0, member)
                return WorkItem(
                    Chunk(settings, Sequence(*own), start), first_head + head, start < stop, block
                )

            own = Chunk(settings, sequence, position)
            chunk = ChunkGradients(loader.unhoisted_at(position), inputs, own, key_head, out)
            chunk.start()
            pl.when(after < stop)(lambda: inputs.fetch_keys(loader, after, key_head))
            return later, after, chunk.finish(gates, following)

        pl.when(begin < stop)(lambda: inputs.fetch_keys(loader, begin, key_head))
        gates = inputs.fetch(
            loader, WorkItem(Chunk(settings, first, begin), first_head, begin < stop)
        )
        unhoisted(
            lambda: lax.while_loop(lambda place: place[1] < stop, visit, (first, begin, gates))
        )

    def clear(padding: Span) -> None:
        corner = padding.start, key_head, half * SIDE
        for ref in (out.q, out.k):
            fill_rows(ref, corner, padding.count, nan=rows.is_refused(row))

        @pl.loop(first_head * blocks, (first_head + settings.group) * blocks)
        def _(head: Array) -> None:
            blank = rows.nan_if_refused(row, zero_vector())
            for ref in (out.g, out.beta):
                Window(ref, (padding.start, head), (0,)).write(blank, padding.count)

    pl.run_scoped(run, workspace(out.q.dtype), collective_axes="warpgroup")
    rows.for_each_padding(row, partition, partition_size, SIDE, clear)
