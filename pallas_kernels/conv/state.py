"""The tokens before a program's own: in x, in an initial state or in a pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import sequences
from pallas_kernels.common.tiles import Span, all_of, div, iota, load_float, pick, store
from pallas_kernels.runtime.launch import Index, Ref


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
