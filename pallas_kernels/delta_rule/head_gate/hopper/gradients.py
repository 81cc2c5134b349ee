"""The last kernel of the backward pass: dq, dk, dg and dβ.

A program walks a partition for one key head, a pair of chunks at a time, and sums over that head's
value heads, 128 columns at a time. dg and dβ are written for each such block. Two warpgroups each
take the rows of one chunk (`gradient_step.py`), and a third one loads (`gradient_inputs.py`).
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, ceil_div, pick, program_index
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.head_gate.hopper.gradient_inputs import PAIR, Loader, Step, Workspace
from pallas_kernels.delta_rule.head_gate.hopper.gradient_step import PairGradients
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.hopper.errors import Errors
from pallas_kernels.delta_rule.scan.job import ScanResults
from pallas_kernels.delta_rule.scan.schedule import choose_partition_size
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.mosaic.moves import Window, fill_rows, sync
from pallas_kernels.mosaic.registers import unhoisted
from pallas_kernels.mosaic.vectors import zero_vector
from pallas_kernels.runtime.launch import Index, InPlace, Output, Ref, launch
from pallas_kernels.runtime.mosaic import either

_Place = tuple[Sequence, Index, Index]  # A pair, and the number of its first step.
_REGISTERS, _LOADER_REGISTERS = 232, 40


def gradients(problem: Problem, results: ScanResults, ill_conditioned: Array) -> Tokens:
    """The problem has dO for v."""
    settings, rows, tokens, errors = problem.settings, problem.rows, problem.tokens, results.errors
    k, gates = tokens.k, (tokens.g, tokens.beta)
    heads, blocks = settings.key_heads * problem.batch, settings.wide_blocks
    partition = choose_partition_size(heads, rows.length, problem.card.multiprocessors, PAIR)
    dq, dk = (Output.like(k) if x is None else InPlace(x) for x in (errors.first, errors.second))
    shape = len(k), settings.value_heads * blocks
    dg, d_beta = (Output(shape, x.dtype if blocks == 1 else jnp.float32) for x in gates)
    *_, out = launch(
        _delta_rule_fused_gradients,
        settings,
        rows.for_mosaic(),
        partition,
        tokens._replace(v=None),
        results._replace(errors=errors.others),
        ill_conditioned,
        Tokens(q=dq, k=dk, v=None, g=dg, beta=d_beta),
        programs=heads * ceil_div(rows.length, partition),
        warps=12,
        mosaic=True,
    )
    dg, d_beta = (
        dx.reshape(*x.shape, blocks).sum(2).astype(x.dtype) if blocks > 1 else dx
        for dx, x in zip((out.g, out.beta), gates, strict=True)
    )
    return out._replace(v=results.d_values, g=dg, beta=d_beta)


def _delta_rule_fused_gradients(
    settings: Settings,
    rows: Rows,
    partition_size: Index,
    tokens: Tokens,
    results: ScanResults,
    ill_conditioned: Ref,
    out: Tokens,
) -> None:
    """Most of E lies in the outputs, and `results` has only the rest; see `Errors`."""
    key_head, partition, row = program_index(
        settings.key_heads, ceil_div(rows.length, partition_size), program=lax.axis_index("program")
    )
    (first, begin), stop = rows.chunks_in(row, partition, partition_size, PAIR)
    own, members = lax.axis_index("warpgroup"), settings.members
    errors = Errors(out.q, out.k) if settings.key_size == settings.value_size else Errors(None)
    results = results._replace(errors=errors._replace(others=results.errors))

    def step_at(place: _Place, member: Index = 0) -> Step:
        sequence, position, number = place
        chunk = Chunk(settings, sequence, position)
        return Step(number + member, chunk, key_head, member, position < stop)

    def walk(visit: Callable[[_Place], _Place]) -> None:
        start = first, begin, jnp.int32(0)
        unhoisted(lambda: lax.while_loop(lambda place: place[1] < stop, visit, start))

    def after(place: _Place) -> _Place:
        sequence, position, number = place
        return *rows.next_chunk(row, sequence, position, PAIR, stop), number + members

    def compute(memory: Workspace) -> None:
        def visit(place: _Place) -> _Place:
            step = step_at(place)
            PairGradients(memory, step, own, results, ill_conditioned, out).run()
            return after(place)

        plgpu.set_max_registers(_REGISTERS, action="increase")
        sync(everyone=True)
        walk(visit)
        rows.for_each_padding(row, partition, partition_size, SIDE, clear)

    def load(memory: Workspace) -> None:
        def visit(place: _Place) -> _Place:
            later = after(place)

            @pl.loop(0, members)
            def _(member: Index) -> None:
                stays = member + 1 < members
                following = jax.tree.map(partial(pick, stays), (place, member + 1), (later, 0))
                loader.serve(step_at(place, member), step_at(*following))

            return later

        plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
        loader = Loader(tokens, results, out.g, memory)
        loader.start(step_at((first, begin, jnp.int32(0))))
        walk(visit)

    def clear(padding: Span) -> None:
        corner = padding.start, key_head, own * SIDE
        for ref in (out.q, out.k):
            fill_rows(ref, corner, padding.count, nan=rows.is_refused(row))

        @pl.loop(key_head * members, (key_head + 1) * members)
        def _(head: Array) -> None:
            blank = rows.nan_if_refused(row, zero_vector())
            for ref in (out.g, out.beta):
                Window(ref, (padding.start, head), (0,)).write(blank, padding.count)

    def run(memory: Workspace) -> None:
        either(own < 2, partial(compute, memory), partial(load, memory))

    pl.run_scoped(run, Workspace.allocate(out.q.dtype), collective_axes="warpgroup")
