"""What the convolution's two kernels share: their tiling, and reading the earlier tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import sequences
from pallas_kernels.common.tiles import (
    Span,
    all_of,
    block,
    ceil_div,
    div,
    iota,
    load_float,
    pick,
    program_index,
    store,
)
from pallas_kernels.runtime.card import Card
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
            (tap * x for tap, x in zip(self.taps, window, strict=True)), jnp.float32(self.bias)
        )


@dataclass(frozen=True)
class StateLayout:
    """Where the W − 1 tokens of a convolution's state lie in a row of `StateBuffers`.

    Channels come in groups of `group`, if the row also holds those of other convolutions.
    """

    tokens: int
    token_stride: int
    channel_stride: int = 1
    first: int = 0
    group: int | None = None
    group_stride: int = 0

    def read(
        self, ref: Ref | None, index: Index, channels: Span, where: Array | None, column: Index = 0
    ) -> list[Array]:
        """The tokens from `column` on in float32, oldest first. Without a ref they are 0."""
        if ref is None:
            return [jnp.zeros(channels.size, jnp.float32)] * self.tokens
        places, mask = self._places(channels, where, column, self.tokens)
        return [load_float(ref, index, x, where=mask) for x in places]

    def write(
        self,
        ref: Ref,
        index: Index,
        channels: Span,
        window: Sequence[Array],
        where: Array | None = None,
        column: int = 0,
    ) -> None:
        places, mask = self._places(channels, where, column, len(window))
        for place, token in zip(places, window, strict=True):
            store(ref, index, place, value=token, where=mask)

    def _places(
        self, channels: Span, where: Array | None, column: Index, count: int
    ) -> tuple[list[Array], Array | None]:
        places = channels.start + iota((channels.size,), 0)
        if self.group is not None:
            places = div(places, self.group) * self.group_stride + lax.rem(places, self.group)
        places = self.first + places * self.channel_stride
        mask = where if channels.count is None else all_of(where, channels.exists())
        return [places + (column + token) * self.token_stride for token in range(count)], mask


def history(
    x_ref: Ref,
    read_state: Callable[[Index, Array], Array] | None,
    sequence: sequences.Sequence,
    position: Index,
    channels: Span,
    count: int,
) -> list[Array]:
    """The `count` tokens before `position`, oldest first.

    `read_state(token, where)` gives a token of the sequence's initial state, or 0.
    """
    tokens = []
    for back in range(count, 0, -1):
        missing = jnp.int32(sequence.start - position + back)
        token = load_float(
            x_ref, pick(missing > 0, 0, position - back), channels, where=missing <= 0
        )
        if read_state is not None:
            token += read_state(pick(missing > 0, count - missing, 0), missing > 0)
        tokens.append(token)
    return tokens


def held(window: Sequence[Array]) -> Callable[[Index, Array], Array]:
    """A `read_state` for a state in registers, which stays right when its slot is overwritten."""

    def read(token: Index, where: Array) -> Array:
        found = jnp.zeros_like(window[0])
        for i, x in enumerate(window):
            found = jnp.where(where & (token == i), x, found)
        return found

    return read
