"""The arrays that hold a call's initial and final states.

Kernels see them as `[rows, elements]` and work out the place in a row themselves. One kernel so
serves any order of a state's axes, and a pool whose slots lie further apart than their size.
"""

import math
from typing import NamedTuple

from jax import Array

from pallas_kernels.runtime.launch import InPlace, Output, Ref


class StateBuffers(NamedTuple):
    """A launch argument."""

    initial: Ref | None = None
    final: Ref | None = None
    in_place: bool = False  # Whether `final` starts as the initial states, as a pool does.

    @classmethod
    def of(cls, states: Array | None, final: Output | None) -> "StateBuffers":
        """Takes both as `[B, N, ...]`."""
        return cls(
            None if states is None else states.reshape(_flat(states.shape, 2)),
            None if final is None else Output(_flat(final.shape, 2), final.dtype),
        )

    @classmethod
    def of_pool(cls, pool: Array) -> "StateBuffers":
        return cls(None, InPlace(pool.reshape(_flat(pool.shape, 1))), in_place=True)

    @property
    def source(self) -> Ref | None:
        return self.final if self.in_place else self.initial

    def recycled(self, is_spare: bool) -> "StateBuffers":
        """Before a launch: lets the final states overwrite spare initial ones, if they can."""
        if not is_spare or self.initial is None or self.final is None:
            return self
        is_alike = self.initial.dtype == self.final.dtype
        return StateBuffers(None, InPlace(self.initial), in_place=True) if is_alike else self

    def for_reading(self) -> "StateBuffers":
        """Before a launch: the argument for an earlier kernel that only reads the first states."""
        return StateBuffers(self.final.array if self.in_place and self.final else self.initial)

    def resumed(self) -> "StateBuffers":
        """After a launch: the argument for a later kernel that writes the other rows."""
        return self if self.final is None else self._replace(final=InPlace(self.final))

    def result(self, like: Array | Output) -> Array | None:
        """After a launch: the final states in the shape of `like`."""
        return None if self.final is None else self.final.reshape(like.shape)


def _flat(shape: tuple[int, ...], leading: int) -> tuple[int, int]:
    return math.prod(shape[:leading]), math.prod(shape[leading:])
