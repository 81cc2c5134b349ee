"""The passes of a variant that prepares all chunks in one kernel, and scans them in another.

The summaries are always the Triton kernel's. The other kernels may be Mosaic ones.
"""

from collections.abc import Callable
from dataclasses import dataclass

from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.state_buffers import StateBuffers
from pallas_kernels.delta_rule.common.arguments import Options, Tokens
from pallas_kernels.delta_rule.common.states import BackwardIO, StateIO
from pallas_kernels.delta_rule.scan.chunks import States
from pallas_kernels.delta_rule.scan.job import Scan, ScanMode, ScanOutputs, ScanResults
from pallas_kernels.delta_rule.scan.schedule import Schedule, choose_schedule
from pallas_kernels.delta_rule.scan.settings import Settings, choose_settings
from pallas_kernels.delta_rule.scan.triton.scan import scan
from pallas_kernels.delta_rule.scan.triton.steps import Operands
from pallas_kernels.delta_rule.scan.triton.summary import split_starts, summarize_shard
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import InPlace, Output


@dataclass(frozen=True)
class PreparedPasses:
    prepare: Callable[[Settings, Rows, Card, Tokens], Operands]
    gradients: Callable[[Settings, Rows, Card, Tokens, Operands, ScanResults], Tokens]
    scan: Callable[[Settings, Rows, Operands, Scan], Scan] = scan
    choose_schedule: Callable[[Settings, Card, Rows, int], Schedule] = choose_schedule
    errors_like_values: bool = False  # Whether E's array has v's dtype, and not the matmuls'.

    def forward(
        self, rows: Rows, tokens: Tokens, options: Options, state_io: StateIO, out: Output | InPlace
    ) -> tuple[Array, StateBuffers]:
        settings, card = choose_settings(tokens, options), options.card
        operands = self.prepare(settings, rows, card, tokens)
        done = self._scan(
            ScanMode.OUTPUT, settings, rows, card, operands, state_io, ScanOutputs(out)
        )
        return done.written.tokens, done.state_io.buffers

    def backward(
        self, rows: Rows, tokens: Tokens, options: Options, state_ios: BackwardIO, d_out: Array
    ) -> tuple[Tokens, StateBuffers]:
        settings, card = choose_settings(tokens, options), options.card
        operands = self.prepare(settings, rows, card, tokens)

        def run(mode: ScanMode, values: Array, state_io: StateIO, dtype: DTypeLike) -> Scan:
            states = States.outputs(settings, len(d_out), state_io.buffers.initial)
            written, own = (
                ScanOutputs(Output(d_out.shape, dtype), states),
                operands._replace(values=values),
            )
            return self._scan(mode, settings, rows, card, own, state_io, written)

        dtype = d_out.dtype if self.errors_like_values else settings.product.dtype
        forward = run(ScanMode.ERRORS, tokens.v, state_ios.forward, dtype)
        reverse = run(ScanMode.VALUE_GRADIENT, d_out, state_ios.reverse, d_out.dtype)
        results = ScanResults.of(d_out, forward, reverse)
        return self.gradients(
            settings, rows, card, tokens, operands, results
        ), reverse.state_io.buffers

    def summarize(self, rows: Rows, tokens: Tokens, options: Options) -> tuple[Array, Array]:
        settings = choose_settings(tokens, options)
        operands = self.prepare(settings, rows, options.card, tokens)
        return summarize_shard(settings, rows, operands, options.reverse)

    def _scan(
        self,
        mode: ScanMode,
        settings: Settings,
        rows: Rows,
        card: Card,
        operands: Operands,
        state_io: StateIO,
        written: ScanOutputs,
    ) -> Scan:
        schedule = self.choose_schedule(settings, card, rows, batch := rows.batch(operands.values))
        starts = split_starts(settings, rows, schedule, operands, state_io, mode.in_reverse)
        return self.scan(
            settings, rows, operands, Scan(mode, batch, schedule, starts, state_io, written)
        )
