"""The gradients of `../triton/gradients.py`. A program takes a partition of one value head.

Each of its two warpgroups has half of the channels. `gradient_step.py` has the arithmetic.
"""

from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, ceil_div, program_index
from pallas_kernels.delta_rule.channel_gate.buffers import gradient_outputs, summed
from pallas_kernels.delta_rule.channel_gate.hopper.channels import ChunkSource
from pallas_kernels.delta_rule.channel_gate.hopper.gradient_step import ChannelGradients
from pallas_kernels.delta_rule.channel_gate.hopper.loader import Loader, WorkItem, Workspace
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.job import ScanResults
from pallas_kernels.delta_rule.scan.schedule import choose_partition_size
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.delta_rule.scan.triton.steps import Operands
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.mosaic.moves import Window, sync
from pallas_kernels.mosaic.permuted import store_permuted
from pallas_kernels.mosaic.registers import unhoisted
from pallas_kernels.mosaic.tiles import zeros
from pallas_kernels.mosaic.vectors import columns, zero_vector
from pallas_kernels.runtime.launch import Index, launch

_Carry = tuple[Sequence, Index, list[Array]]  # A chunk, and the parameters' gradients so far.


def gradients(problem: Problem, _: Operands, results: ScanResults) -> Tokens:
    settings, rows, tokens = problem.settings, problem.rows, problem.tokens
    batch, card = problem.batch, problem.card
    partition = choose_partition_size(
        batch * settings.value_heads, rows.length, card.multiprocessors
    )
    partitions = batch * ceil_div(rows.length, partition)
    found = launch(
        _kda_fused_gradients,
        settings,
        rows.for_mosaic(),
        partition,
        tokens._replace(v=None),
        results,
        gradient_outputs(settings, tokens, partitions),
        programs=settings.value_heads * partitions,
        warps=8,
        mosaic=True,
    )[-1]
    return summed(settings, tokens, found._replace(v=results.d_values), batch)


def _kda_fused_gradients(
    settings: Settings, rows: Rows, size: Index, tokens: Tokens, results: ScanResults, out: Tokens
) -> None:
    partitions, half = ceil_div(rows.length, size), lax.axis_index("warpgroup")
    head, partition, row = program_index(
        settings.value_heads, partitions, program=lax.axis_index("program")
    )
    first, stop = rows.chunks_in(row, partition, size, SIDE)

    def item(sequence: Sequence, position: Index) -> WorkItem:
        return WorkItem(Chunk(settings, sequence, position), head, position < stop)

    def run(memory: Workspace) -> None:
        loader = Loader(tokens, results, memory, half)
        sum_refs = out.a_log, out.dt_bias

        def visit(carry: _Carry) -> _Carry:
            sequence, position, sums = carry
            following = rows.next_chunk(row, sequence, position, SIDE, stop)
            source = ChunkSource(tokens, Chunk(settings, sequence, position), head)
            found = ChannelGradients(loader, source, out).run(item(*following))
            return *following, [x + y for x, y in zip(sums, found, strict=True)]

        loader.fetch_channels(item(*first))
        loader.fetch(item(*first))
        sums = [zero_vector() for ref in sum_refs if ref is not None]
        *_, sums = unhoisted(lambda: lax.while_loop(lambda x: x[1] < stop, visit, (*first, sums)))

        corner, vector = (
            (row * partitions + partition, head, half * SIDE),
            memory.vectors.at[half, 0],
        )
        for ref, total in zip(sum_refs, sums, strict=False):
            sync(everyone=True)
            vector[...] = rows.nan_if_refused(row, total)
            sync()
            store_permuted(columns(vector), ref, corner, 0, 1)

    def clear(padding: Span) -> None:
        corner = padding.start, head, half * SIDE
        for ref in (out.q, out.k, out.g):
            store_permuted(rows.nan_if_refused(row, zeros()), ref, corner, 0, padding.count)
        blank = rows.nan_if_refused(row, zero_vector())
        Window(out.beta, corner[:2], (0,)).write(blank, padding.count)

    pl.run_scoped(run, Workspace.allocate(tokens), collective_axes="warpgroup")
    rows.for_each_padding(row, partition, size, SIDE, clear)
