"""The passes of a variant that prepares all chunks in one kernel, and scans them in another.

The summaries are always the Triton kernel's. The other kernels may be Mosaic ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.common.sequences import Rows
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.states import NO_STATES, BackwardIO, StateIO
from pallas_kernels.delta_rule.scan.chunks import States
from pallas_kernels.delta_rule.scan.job import Scan, ScanMode, ScanOutputs, ScanResults
from pallas_kernels.delta_rule.scan.schedule import Schedule, choose_schedule
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.delta_rule.scan.splits import Summaries
from pallas_kernels.delta_rule.scan.triton.scan import scan
from pallas_kernels.delta_rule.scan.triton.steps import Operands
from pallas_kernels.delta_rule.scan.triton.summary import summarize
from pallas_kernels.runtime.launch import Output


@dataclass(frozen=True)
class PreparedPasses:
    prepare: Callable[[Problem], Operands]
    gradients: Callable[[Problem, Operands, ScanResults], Tokens]
    scan: Callable[[Settings, Rows, Operands, Scan], Scan] = scan
    choose_schedule: Callable[[Problem], Schedule] = choose_schedule
    errors_like_values: bool = False  # Whether E's array has v's dtype, and not the matmuls'.

    def forward(self, problem: Problem, state_io: StateIO, out: ScanOutputs) -> Scan:
        return self._run(problem, self.prepare(problem), ScanMode.OUTPUT, state_io, out)

    def backward(self, problem: Problem, io: BackwardIO, d_out: Array) -> tuple[Tokens, Scan]:
        settings, operands = problem.settings, self.prepare(problem)

        def run(mode: ScanMode, values: Array, state_io: StateIO, dtype: DTypeLike) -> Scan:
            states = States.outputs(settings, len(d_out), state_io.buffers.initial)
            out = ScanOutputs(Output(d_out.shape, dtype), states)
            return self._run(problem, operands._replace(values=values), mode, state_io, out)

        dtype = d_out.dtype if self.errors_like_values else settings.matmul.dtype
        forward = run(ScanMode.ERRORS, operands.values, io.forward, dtype)
        reverse = run(ScanMode.VALUE_GRADIENT, d_out, io.reverse, d_out.dtype)
        return self.gradients(problem, operands, ScanResults.of(d_out, forward, reverse)), reverse

    def summarize(self, problem: Problem, reverse: bool) -> Summaries:
        return summarize(self.prepare(problem), problem, problem.rows.length, reverse, NO_STATES)

    def _run(
        self, problem: Problem, operands: Operands, mode: ScanMode, io: StateIO, out: ScanOutputs
    ) -> Scan:
        schedule = self.choose_schedule(problem)
        job = Scan.plan(problem, mode, schedule, partial(summarize, operands), io, out)
        return self.scan(problem.settings, problem.rows, operands, job)
