"""The passes, as `delta_rule/passes.py` finds them."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.states import NO_STATES, BackwardIO, StateIO
from pallas_kernels.delta_rule.head_gate.hopper.gradient_inputs import PAIR
from pallas_kernels.delta_rule.head_gate.hopper.gradients import gradients
from pallas_kernels.delta_rule.head_gate.hopper.scan import scan
from pallas_kernels.delta_rule.head_gate.hopper.summary import summarize
from pallas_kernels.delta_rule.scan.chunks import States
from pallas_kernels.delta_rule.scan.hopper.errors import Errors
from pallas_kernels.delta_rule.scan.job import Scan, ScanMode, ScanOutputs, ScanResults
from pallas_kernels.delta_rule.scan.schedule import choose_mosaic_schedule
from pallas_kernels.delta_rule.scan.settings import Problem
from pallas_kernels.delta_rule.scan.splits import Summaries
from pallas_kernels.runtime.launch import Output, Ref


class FusedPasses:
    def forward(self, problem: Problem, state_io: StateIO, out: ScanOutputs) -> Scan:
        job = _plan(_in_pairs(problem), ScanMode.OUTPUT, state_io, out)
        return scan(problem, (job, problem.tokens.v))[0]

    def backward(self, problem: Problem, io: BackwardIO, d_out: Array) -> tuple[Tokens, Scan]:
        problem = _in_pairs(problem)
        settings, tokens, on_d_out = problem.settings, problem.tokens, problem.with_values(d_out)
        states, d_states = (
            States.outputs(settings, len(d_out), x.buffers.initial, d_out.dtype) for x in io
        )
        flags: Ref = Output(tokens.g.shape, jnp.float32)
        written = ScanOutputs(Errors.outputs(settings, tokens.k), states, flags)
        forward = _plan(problem, ScanMode.ERRORS, io.forward, written)
        written = ScanOutputs(Output.like(d_out), d_states)
        reverse = _plan(on_d_out, ScanMode.VALUE_GRADIENT, io.reverse, written)
        reverse, forward = scan(problem, (reverse, d_out), (forward, tokens.v))
        results, flags = ScanResults.of(d_out, forward, reverse), forward.written.ill_conditioned
        return gradients(on_d_out, results, flags), reverse

    def summarize(self, problem: Problem, reverse: bool) -> Summaries:
        return summarize(problem, problem.rows.length, reverse, NO_STATES)


def _in_pairs(problem: Problem) -> Problem:
    return problem._replace(settings=replace(problem.settings, stride=PAIR))


def _plan(problem: Problem, mode: ScanMode, io: StateIO, written: ScanOutputs) -> Scan:
    def limit(room: int) -> int:
        """In reverse, use half the SMs, unless three splits fit: halving would leave some idle."""
        return room // 2 if mode.in_reverse and room != 3 else room

    return Scan.plan(problem, mode, choose_mosaic_schedule(problem, limit), summarize, io, written)


PASSES = FusedPasses()
