"""The passes, as `delta_rule/passes.py` finds them."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.state_buffers import StateBuffers
from pallas_kernels.delta_rule.common.arguments import Options, Tokens
from pallas_kernels.delta_rule.common.states import BackwardIO, StateIO
from pallas_kernels.delta_rule.head_gate.hopper.gradient_inputs import GradientInputs
from pallas_kernels.delta_rule.head_gate.hopper.gradients import gradients
from pallas_kernels.delta_rule.head_gate.hopper.scan import scan_both_ways, scan_outputs
from pallas_kernels.delta_rule.head_gate.hopper.summary import split_starts, summarize_shard
from pallas_kernels.delta_rule.scan.chunks import States
from pallas_kernels.delta_rule.scan.hopper.errors import Errors
from pallas_kernels.delta_rule.scan.job import Scan, ScanMode, ScanOutputs, ScanResults
from pallas_kernels.delta_rule.scan.schedule import choose_mosaic_schedule
from pallas_kernels.delta_rule.scan.settings import choose_settings
from pallas_kernels.runtime.launch import InPlace, Output, Ref


class FusedPasses:
    def forward(
        self, rows: Rows, tokens: Tokens, options: Options, state_io: StateIO, out: Output | InPlace
    ) -> tuple[Array, StateBuffers]:
        scan = _plan(ScanMode.OUTPUT, rows, tokens, options, state_io, ScanOutputs(out))
        scan = scan_outputs(choose_settings(tokens, options), rows, tokens, scan)
        return scan.written.tokens, scan.state_io.buffers

    def backward(
        self, rows: Rows, tokens: Tokens, options: Options, state_ios: BackwardIO, d_out: Array
    ) -> tuple[Tokens, StateBuffers]:
        settings, with_d_out = choose_settings(tokens, options), tokens._replace(v=d_out)
        states, d_states = (
            States.outputs(settings, len(d_out), x.buffers.initial) for x in state_ios
        )
        flags: Ref = Output(tokens.g.shape, jnp.float32)
        written = ScanOutputs(Errors.outputs(settings, tokens.k), states, flags)
        forward = _plan(ScanMode.ERRORS, rows, tokens, options, state_ios.forward, written)
        written = ScanOutputs(Output.like(d_out), d_states)
        reverse = _plan(
            ScanMode.VALUE_GRADIENT, rows, with_d_out, options, state_ios.reverse, written
        )
        reverse, forward = scan_both_ways(settings, rows, tokens, d_out, reverse, forward)
        found, flags = ScanResults.of(d_out, forward, reverse), forward.written.ill_conditioned
        inputs = GradientInputs(
            with_d_out, found.d_values, found.states, found.d_states, flags, found.errors.others
        )
        return gradients(
            settings, rows, options.card, inputs, found.errors
        ), reverse.state_io.buffers

    def summarize(self, rows: Rows, tokens: Tokens, options: Options) -> tuple[Array, Array]:
        return summarize_shard(choose_settings(tokens, options), rows, tokens, options.reverse)


def _plan(
    mode: ScanMode,
    rows: Rows,
    tokens: Tokens,
    options: Options,
    state_io: StateIO,
    written: ScanOutputs,
) -> Scan:
    """Divides a scan among programs, and finds the states that its splits start from."""

    def limit(room: int) -> int:
        """In reverse, use half the SMs, unless three splits fit: halving would leave some idle."""
        return room // 2 if mode.in_reverse and room != 3 else room

    settings, batch = choose_settings(tokens, options), rows.batch(tokens.k)
    schedule = choose_mosaic_schedule(settings, options.card, rows, batch, limit)
    starts = split_starts(settings, rows, schedule, tokens, state_io, mode.in_reverse)
    return Scan(mode, batch, schedule, starts, state_io, written)


PASSES = FusedPasses()
