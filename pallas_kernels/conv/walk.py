"""What the convolution's kernels share: their tiling and the filter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.common import sequences
from pallas_kernels.common.tiles import Span, block, ceil_div, load_float, program_index
from pallas_kernels.conv.state import history
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.interpreter import unfused
from pallas_kernels.runtime.launch import Index, Ref


@dataclass(frozen=True)
class Settings:
    parts: tuple[int, ...]  # The channels of each output.
    activation: str | None
    unroll: int  # Tokens that are loaded at a time.
    width: int = 512  # Channels that a program takes: four for each thread.

    @property
    def blocks(self) -> list[int]:
        return [ceil_div(channels, self.width) for channels in self.parts]


def choose_settings(
    parts: tuple[int, ...], activation: str | None, x: Array, card: Card, *, backward: bool
) -> tuple[Settings, int]:
    """The settings, and the tokens in a program's partition."""
    batch, length, _ = x.shape
    unroll, longest = (4, 256) if backward else (8, 64)
    settings = Settings(parts, activation, 1 if length == 1 else unroll)
    # Each partition rereads its neighbours' edges, so use the longest that still fill the card.
    partitions = ceil_div(8 * card.multiprocessors, batch * sum(settings.blocks))
    return settings, min(max(ceil_div(length, partitions * unroll) * unroll, 16), longest)


class ConvArrays(NamedTuple):
    """The inputs or their gradients. A parameter's gradient is a partial sum for each partition."""

    x: Ref
    weight: Ref
    bias: Ref | None
    state: Ref | None = None

    def before(self, sequence: sequences.Sequence, position: Index, channels: Span) -> list[Array]:
        """The W − 1 tokens before `position`, from x and the sequence's initial state."""

        def read_state(token: Index, where: Array) -> Array:
            return load_float(self.state, sequence.number, token, channels, where=where)

        given = None if self.state is None else read_state
        return history(self.x, given, sequence, position, channels, self.weight.shape[1] - 1)


class ConvBlock(NamedTuple):
    """A program's work: a partition of a row, for a block of channels."""

    part: int
    channels: Span  # In x and the parameters.
    columns: Span  # In the part.
    partition: Index
    partitions: Index
    row: Index


def at_own_place(settings: Settings, partitions: Index, work: Callable[[ConvBlock], None]) -> None:
    number, partition, row = program_index(sum(settings.blocks), partitions)
    first_blocks, first_channels = (
        list(accumulate(sizes, initial=0)) for sizes in (settings.blocks, settings.parts)
    )

    def work_on(part: int) -> None:
        @pl.when((first_blocks[part] <= number) & (number < first_blocks[part + 1]))
        def _() -> None:
            columns = block(number - first_blocks[part], settings.width, settings.parts[part])
            channels = columns._replace(start=first_channels[part] + columns.start)
            work(ConvBlock(part, channels, columns, partition, partitions, row))

    for part in range(len(settings.parts)):
        work_on(part)


class Filter(NamedTuple):
    taps: list[Array]
    bias: Array | float

    @classmethod
    def read(cls, weight_ref: Ref, bias_ref: Ref | None, channels: Span) -> "Filter":
        taps = [load_float(weight_ref, channels, tap) for tap in range(weight_ref.shape[1])]
        return cls(taps, 0.0 if bias_ref is None else load_float(bias_ref, channels))

    def __call__(self, window: Sequence[Array]) -> Array:
        """Returns the pre-activation p for a window of W tokens."""
        return sum(
            (unfused(tap * x) for tap, x in zip(self.taps, window, strict=True)),
            jnp.float32(self.bias),
        )
