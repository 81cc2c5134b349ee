"""The kernels, as `delta_rule/passes.py` finds them."""

from pallas_kernels.delta_rule.channel_gate.hopper.gradients import gradients
from pallas_kernels.delta_rule.channel_gate.hopper.prepare import prepare
from pallas_kernels.delta_rule.channel_gate.hopper.scan import scan
from pallas_kernels.delta_rule.scan.schedule import Schedule, choose_mosaic_schedule
from pallas_kernels.delta_rule.scan.settings import Problem
from pallas_kernels.delta_rule.scan.triton.passes import PreparedPasses

_FEWEST_SPLITS = 12


def _choose_schedule(problem: Problem, scans: int) -> Schedule:
    """A step is short and few heads forget, so few splits pay. Spare SMs halve a head instead."""
    schedule = choose_mosaic_schedule(problem, lambda room: room * (room >= _FEWEST_SPLITS))
    room = problem.card.multiprocessors // (problem.batch * problem.settings.value_heads)
    is_narrow = problem.rows.offsets is None and 2 * scans <= room < _FEWEST_SPLITS
    return schedule._replace(is_narrow=is_narrow)


# E is bfloat16 in an array of dO's dtype, since the two pass through one tile.
PASSES = PreparedPasses(prepare, gradients, scan, _choose_schedule, errors_like_values=True)
