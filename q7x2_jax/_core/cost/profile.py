"""A device's speeds, and the time that they give a piece of work."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from q7x2_jax._core.cost.work import Work

# Where a device has no rate for a unit, its work goes to this one.
_SUBSTITUTES = {
    "float16": "bfloat16",
    "float8": "bfloat16",
    "int8": "bfloat16",
    "tf32": "float32",
    "float64": "float32",
}

LARGEST_SHARES = {"arithmetic": 2, "memory": 16}
"""A peak that was measured can be beaten a little, and a cache serves bytes faster than memory."""

_CACHED_BYTES = 256 << 20  # Beyond this, a cache holds no share that matters.


class Efficiency(NamedTuple):
    """How one kind of op runs. `arithmetic` and `memory` are shares of the peak rates."""

    launch_us: float
    arithmetic: float = 1.0
    memory: float = 1.0
    step_us: float = 0.0


@dataclass(frozen=True)
class Profile:
    """A device, with the fields of its file."""

    name: str
    source: str
    launch_us: float
    memory_gb_per_s: float
    tflops: Mapping[str, float]
    kinds: Mapping[str, Efficiency] = field(default_factory=dict)

    def microseconds(self, work: Work) -> float:
        own = self.efficiency(work)
        arithmetic = work.flops / (self.peak_tflops(work.unit) * 1e6) / own.arithmetic
        memory = work.bytes / (self.memory_gb_per_s * 1e3) / own.memory
        if work.bytes > _CACHED_BYTES and work.kind == "matmul" and own.memory > 1:
            # A product's share is fitted to small ones. A large one is no faster than a copy.
            memory *= own.memory / min(self.kinds.get("elementwise", own).memory, 1)
        return own.launch_us + max(arithmetic + work.steps * own.step_us, memory)

    def efficiency(self, work: Work) -> Efficiency:
        """Returns the efficiency of the work's kind, or of the nearest kind in the profile."""
        family = "elementwise" if work.unit == "float32" else "matmul"
        for kind in (work.kind, work.kind.partition("/")[0], family):
            if kind in self.kinds:
                return self.kinds[kind]
        return Efficiency(self.launch_us)

    def peak_tflops(self, unit: str) -> float:
        if unit == "tf32x3":
            return self.peak_tflops("tf32") / 3
        return self.tflops[unit if unit in self.tflops else _SUBSTITUTES[unit]]
