"""The fused scans, which do the work of Triton's first two kernels in one.

The two scans of a backward pass do not need each other, and share one launch. The reverse one then
has only half of the card to fill, and needs half as many of its costly splits. The forward one's
are free, since the forward pass has kept their states.
"""

from pallas_kernels.common.sequences import Rows
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.head_gate.hopper.prepare import prepare_range
from pallas_kernels.delta_rule.head_gate.hopper.ring import HeadRing
from pallas_kernels.delta_rule.head_gate.hopper.steps import recurrence
from pallas_kernels.delta_rule.scan.hopper.program import Jobs, Program, launch_scans, run_scans
from pallas_kernels.delta_rule.scan.job import Scan, ScanMode
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.runtime.launch import Index, Ref


def scan(problem: Problem, *jobs: tuple[Scan, Ref]) -> list[Scan]:
    """Each scan comes with its v or dO. The longer programs should come first."""
    tokens = problem.tokens._replace(v=None)
    return launch_scans(_delta_rule_fused, problem.settings, problem.rows, tokens, list(jobs))


def _delta_rule_fused(settings: Settings, rows: Rows, tokens: Tokens, jobs: Jobs) -> None:
    def inputs(program: Program, values: Ref) -> Tokens:
        queries = None if program.scan.mode is ScanMode.ERRORS else tokens.q
        return tokens._replace(q=queries, v=values)

    def consume(program: Program, values: Ref, ring: HeadRing, half: Index) -> None:
        program.run(recurrence(settings, inputs(program, values), ring, half), half)

    def prepare(program: Program, values: Ref, ring: HeadRing, parity: Index) -> None:
        own, flags = inputs(program, values), program.scan.written.ill_conditioned
        prepare_range(settings, own, program.tokens, program.head, flags, ring, parity)

    run_scans(settings, rows, jobs, HeadRing.allocate(tokens), (consume, prepare))
