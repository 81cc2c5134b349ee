"""What the consumers ask of a variant."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from pallas_kernels.delta_rule.scan.hopper.pipeline import ChunkPlace
from pallas_kernels.mosaic.moves import load_tile
from pallas_kernels.mosaic.tiles import widen
from pallas_kernels.runtime.launch import Index, Ref

State = Sequence[Array]
"""A consumer's 64 columns of the state, transposed: a tile for each half of the keys."""


@dataclass(frozen=True)
class ConsumerStep(ABC):
    """A variant's arithmetic for one chunk, in the order that keeps it within the registers."""

    number: Index
    place: ChunkPlace
    state: State
    rounded: State  # The same in bfloat16.
    values_ref: Ref  # V or dO.
    fetch_next: Callable[[], None]
    store: Callable[[Array], None]  # Writes out the result.
    ill_conditioned: Array | None  # None unless the step is compensated.

    @abstractmethod
    def forward_step(self, *, with_output: bool) -> tuple[State, Array | None]:
        """Returns S'ᵀ, and Oᵀ if `with_output` or else Eᵀ. That is None if it has been stored."""

    @abstractmethod
    def backward_step(self) -> tuple[State, Array]:
        """Returns dSᵀ and dVᵀ."""

    def _values(self) -> Array:
        return widen(load_tile(self.values_ref, transpose=True))


class Recurrence(NamedTuple):
    """What a variant gives a consumer."""

    # Its shared memory, with `ill_conditioned(step)`, the tiles `values`, and the barriers
    # `values_arrived`, `prepared` and `consumed`.
    ring: Any
    values: Ref  # V or dO, in global memory.
    step: Callable[..., ConsumerStep]
    refine: Callable[[Index], None] = lambda number: None  # Runs before an ill-conditioned step.
