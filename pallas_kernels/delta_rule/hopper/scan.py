"""The fused scans, which do the work of `triton/prepare.py` and `triton/scan.py`.

The two scans of a backward pass do not need each other, and share one launch. The reverse one then
has only half of the card to fill, and needs half as many of its costly cuts. The forward one's cuts
are free, since the forward pass has kept their states.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.sequences import Rows
from pallas_kernels.delta_rule.common.settings import Settings
from pallas_kernels.delta_rule.hopper.pipeline import (
    KEY_SLOTS,
    WARPS,
    Role,
    RuleInputs,
    Shared,
    run_roles,
)
from pallas_kernels.delta_rule.hopper.prepare import prepare_range
from pallas_kernels.delta_rule.hopper.program import Program, Scan
from pallas_kernels.delta_rule.hopper.scanner import Scanner
from pallas_kernels.mosaic.compat import either
from pallas_kernels.runtime.launch import Index, Ref, launch


def scan_outputs(settings: Settings, rows: Rows, inputs: RuleInputs, scan: Scan) -> Scan:
    return launch(
        _delta_rule_fused,
        *(settings, rows.for_mosaic(), inputs, scan),
        programs=scan.programs(settings),
        warps=WARPS,
        mosaic=True,
    )[-1]


def scan_both_ways(
    settings: Settings, rows: Rows, inputs: RuleInputs, d_out: Array, reverse: Scan, forward: Scan
) -> tuple[Scan, Scan]:
    return launch(
        _delta_rule_fused_both_ways,
        *(settings, rows.for_mosaic(), inputs, d_out, reverse, forward),
        programs=reverse.programs(settings) + forward.programs(settings),
        warps=WARPS,
        mosaic=True,
    )[-2:]


def _delta_rule_fused(settings: Settings, rows: Rows, inputs: RuleInputs, scan: Scan) -> None:
    program = Program.of(settings, rows, scan, lax.axis_index("program"))
    scanner, preparer = (partial(role, program, inputs) for role in (_scan, _prepare))
    run_roles(Shared.allocate(inputs), scanner, preparer)


def _delta_rule_fused_both_ways(
    settings: Settings, rows: Rows, inputs: RuleInputs, d_out: Ref, reverse: Scan, forward: Scan
) -> None:
    """The reverse scan's programs are the longer ones, and so come first."""
    number, first = lax.axis_index("program"), reverse.programs(settings)

    def by_direction(role: Callable[..., None]) -> Role:
        def run(memory: tuple[Shared, Any], index: Index) -> None:
            shared, without_queries = memory[0], memory[0]._replace(keys_arrived=memory[1])

            def back() -> None:
                program = Program.of(settings, rows, reverse, number)
                role(program, inputs._replace(v=d_out), shared, index)

            def forth() -> None:
                program = Program.of(settings, rows, forward, number - first)
                role(program, inputs._replace(q=None), without_queries, index)

            either(number < first, back, forth)

        return run

    memory = Shared.allocate(inputs), plgpu.Barrier(num_arrivals=2, num_barriers=KEY_SLOTS)
    run_roles(memory, by_direction(_scan), by_direction(_prepare))


def _scan(program: Program, inputs: RuleInputs, shared: Shared, half: Index) -> None:
    program.run(partial(Scanner, inputs=inputs), shared, half)


def _prepare(program: Program, inputs: RuleInputs, shared: Shared, parity: Index) -> None:
    flags = program.scan.written.crowded
    prepare_range(program.settings, inputs, program.tokens, program.head, flags, shared, parity)
