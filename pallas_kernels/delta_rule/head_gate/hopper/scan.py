"""The fused scans, which do the work of Triton's first two kernels in one.

The two scans of a backward pass do not need each other, and share one launch. The reverse one then
has only half of the card to fill, and needs half as many of its costly splits. The forward one's
are free, since the forward pass has kept their states.
"""

from collections.abc import Callable
from functools import partial

from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.sequences import Rows
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.head_gate.hopper.prepare import prepare_range
from pallas_kernels.delta_rule.head_gate.hopper.ring import HeadRing
from pallas_kernels.delta_rule.head_gate.hopper.steps import recurrence
from pallas_kernels.delta_rule.scan.hopper.pipeline import KEY_STAGES, WARPS, Role, run_roles
from pallas_kernels.delta_rule.scan.hopper.program import Program
from pallas_kernels.delta_rule.scan.job import Scan
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.runtime.launch import Index, Ref, launch
from pallas_kernels.runtime.mosaic import either


def scan_outputs(problem: Problem, scan: Scan) -> Scan:
    settings, rows, inputs = problem.settings, problem.rows.for_mosaic(), problem.tokens
    programs = scan.programs(settings)
    return launch(
        _delta_rule_fused, settings, rows, inputs, scan, programs=programs, warps=WARPS, mosaic=True
    )[-1]


def scan_both_ways(
    problem: Problem, d_out: Array, reverse: Scan, forward: Scan
) -> tuple[Scan, Scan]:
    *_, reverse, forward = launch(
        _delta_rule_fused_both_ways,
        problem.settings,
        problem.rows.for_mosaic(),
        problem.tokens,
        d_out,
        reverse,
        forward,
        programs=reverse.programs(problem.settings) + forward.programs(problem.settings),
        warps=WARPS,
        mosaic=True,
    )
    return reverse, forward


def _delta_rule_fused(settings: Settings, rows: Rows, inputs: Tokens, scan: Scan) -> None:
    program = Program.of(settings, rows, scan, lax.axis_index("program"))
    consumer, producer = (partial(role, program, inputs) for role in (_scan, _prepare))
    run_roles(HeadRing.allocate(inputs), consumer, producer)


def _delta_rule_fused_both_ways(
    settings: Settings, rows: Rows, inputs: Tokens, d_out: Ref, reverse: Scan, forward: Scan
) -> None:
    """The reverse scan's programs are the longer ones, and so come first."""
    number, first = lax.axis_index("program"), reverse.programs(settings)

    def by_direction(role: Callable[..., None]) -> Role[tuple[HeadRing, Ref]]:
        def run(memory: tuple[HeadRing, Ref], index: Index) -> None:
            shared, without_queries = memory[0], memory[0]._replace(keys_arrived=memory[1])

            def back() -> None:
                program = Program.of(settings, rows, reverse, number)
                role(program, inputs._replace(v=d_out), shared, index)

            def forth() -> None:
                program = Program.of(settings, rows, forward, number - first)
                role(program, inputs._replace(q=None), without_queries, index)

            either(number < first, back, forth)

        return run

    memory = HeadRing.allocate(inputs), plgpu.Barrier(num_arrivals=2, num_barriers=KEY_STAGES)
    run_roles(memory, by_direction(_scan), by_direction(_prepare))


def _scan(program: Program, inputs: Tokens, shared: HeadRing, half: Index) -> None:
    program.run(recurrence(program.settings, inputs, shared, half), half)


def _prepare(program: Program, inputs: Tokens, shared: HeadRing, parity: Index) -> None:
    flags = program.scan.written.ill_conditioned
    prepare_range(program.settings, inputs, program.tokens, program.head, flags, shared, parity)
