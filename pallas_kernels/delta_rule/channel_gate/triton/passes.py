"""The kernels, as `delta_rule/passes.py` finds them."""

from pallas_kernels.delta_rule.channel_gate.triton.gradients import gradients
from pallas_kernels.delta_rule.channel_gate.triton.prepare import prepare
from pallas_kernels.delta_rule.scan.triton.passes import PreparedPasses

PASSES = PreparedPasses(prepare, gradients)
