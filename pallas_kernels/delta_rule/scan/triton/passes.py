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

Jobs = list[tuple[Scan, Operands]]


def _scan_each(settings: Settings, rows: Rows, jobs: Jobs) -> list[Scan]:
    return [scan(settings, rows, operands, job) for job, operands in jobs]


@dataclass(frozen=True)
class PreparedPasses:
    prepare: Callable[[Problem], Operands]
    gradients: Callable[[Problem, Operands, ScanResults], Tokens]
    scan: Callable[[Settings, Rows, Jobs], list[Scan]] = _scan_each
    # It also takes the number of scans that run together.
    choose_schedule: Callable[[Problem, int], Schedule] = lambda x, _: choose_schedule(x)
    errors_like_values: bool = False  # Whether E's array has v's dtype, and not the matmuls'.

    def forward(self, problem: Problem, state_io: StateIO, out: ScanOutputs) -> Scan:
        schedule, operands = self.choose_schedule(problem, 1), self.prepare(problem)
        job = Scan.plan(
            problem, ScanMode.OUTPUT, schedule, partial(summarize, operands), state_io, out
        )
        return self.scan(problem.settings, problem.rows, [(job, operands)])[0]

    def backward(self, problem: Problem, io: BackwardIO, d_out: Array) -> tuple[Tokens, Scan]:
        settings, operands = problem.settings, self.prepare(problem)
        schedule, rounded = self.choose_schedule(problem, 2), settings.matmul.dtype

        def plan(
            mode: ScanMode, own: Operands, io: StateIO, dtype: DTypeLike
        ) -> tuple[Scan, Operands]:
            states = States.outputs(settings, len(d_out), io.buffers.initial, rounded)
            out = ScanOutputs(Output(d_out.shape, dtype), states)
            return Scan.plan(problem, mode, schedule, partial(summarize, own), io, out), own

        jobs = [
            plan(ScanMode.VALUE_GRADIENT, operands._replace(values=d_out), io.reverse, d_out.dtype),
            plan(
                ScanMode.ERRORS,
                operands,
                io.forward,
                d_out.dtype if self.errors_like_values else rounded,
            ),
        ]
        reverse, forward = self.scan(settings, problem.rows, jobs)
        return self.gradients(problem, operands, ScanResults.of(d_out, forward, reverse)), reverse

    def summarize(self, problem: Problem, reverse: bool) -> Summaries:
        return summarize(self.prepare(problem), problem, problem.rows.length, reverse, NO_STATES)
