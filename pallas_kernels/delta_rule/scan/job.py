"""One scan of all rows: where it starts, and what it writes."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from pallas_kernels.delta_rule.common.states import StateIO
from pallas_kernels.delta_rule.scan.chunks import States
from pallas_kernels.delta_rule.scan.join import join
from pallas_kernels.delta_rule.scan.schedule import Schedule
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.delta_rule.scan.splits import Starts, Summaries
from pallas_kernels.runtime.launch import Index, Ref

Summarize = Callable[[Problem, int, bool, StateIO], Summaries]
"""Takes the tokens in a split too, and whether the scan runs in reverse."""


class ScanMode(enum.Enum):
    """What a scan writes for each token."""

    OUTPUT = enum.auto()
    ERRORS = enum.auto()
    VALUE_GRADIENT = enum.auto()

    @property
    def in_reverse(self) -> bool:
        return self is ScanMode.VALUE_GRADIENT


class ScanOutputs(NamedTuple):
    """A launch argument: what a scan writes."""

    tokens: Ref  # [tokens, Hv, V]
    states: States | None = None
    ill_conditioned: Ref | None = None  # At each chunk's first token: [tokens, Hv].


class Scan(NamedTuple):
    """A launch argument."""

    mode: ScanMode
    batch: Index
    schedule: Schedule
    starts: Starts | None
    state_io: StateIO
    written: ScanOutputs

    @classmethod
    def plan(
        cls,
        problem: Problem,
        mode: ScanMode,
        schedule: Schedule,
        summarize: Summarize,
        state_io: StateIO,
        written: ScanOutputs,
    ) -> "Scan":
        """Finds the states that the splits start from, if there are several."""
        starts = None
        if schedule.split_size < problem.rows.length:
            summaries = summarize(problem, schedule.split_size, mode.in_reverse, state_io)
            starts = join(problem.settings, problem.rows, summaries, state_io)
        return cls(mode, problem.batch, schedule, starts, state_io, written)

    def blocks(self, settings: Settings) -> int:
        """The Mosaic programs among which a head's columns are divided."""
        return settings.wide_blocks * (1 + self.schedule.is_narrow)

    def programs(self, settings: Settings) -> Index:
        return self.blocks(settings) * settings.value_heads * self.schedule.partitions * self.batch


class ScanResults(NamedTuple):
    """A launch argument: dO, and what the two scans of a backward pass have written."""

    d_out: Ref
    errors: Ref
    d_values: Ref
    states: States
    d_states: States

    @classmethod
    def of(cls, d_out: Array, forward: Scan, reverse: Scan) -> "ScanResults":
        states, d_states = forward.written.states, reverse.written.states
        assert states is not None and d_states is not None
        return cls(d_out, forward.written.tokens, reverse.written.tokens, states, d_states)
