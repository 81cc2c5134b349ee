"""Divides independent rows among programs, for the memory-bound kernels."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.tiles import Span, ceil_div, program_index
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index

_Carry = TypeVar("_Carry")


class RowTiles(NamedTuple):
    """A launch argument: each program takes `share` of the `rows` of one batch element."""

    rows: Index
    share: Index

    @classmethod
    def summing(cls, batch: int, rows: int, height: int, card: Card) -> "RowTiles":
        """Divides rows among just enough programs to fill the card, for partial sums."""
        programs = ceil_div(16 * card.multiprocessors, batch)
        return cls(rows, ceil_div(rows, programs * height) * height)

    @property
    def programs(self) -> Index:
        """Returns the number of programs for one batch element."""
        return ceil_div(self.rows, self.share)

    def fold(self, height: int, step: Callable[[Span, _Carry], _Carry], carry: _Carry) -> _Carry:
        """Runs `step` over this program's rows, `height` at a time."""
        number, element = program_index(self.programs)
        first = element * self.rows + number * self.share
        count = jnp.minimum(self.share, self.rows - number * self.share)

        def body(i: Array, carry: _Carry) -> _Carry:
            return step(Span(first + i * height, height, count - i * height), carry)

        return lax.fori_loop(0, ceil_div(count, height), body, carry)


def own_rows(rows: Index, height: int) -> Span:
    """Returns this program's rows, in a launch in which each program takes one tile."""
    first = pl.program_id(0) * height
    return Span(first, height, rows - first)


def whole_row(width: int) -> Span:
    size = pl.next_power_of_2(width)
    return Span(0, size, None if size == width else width)


def tile_height(width: int, elements: int) -> int:
    """The rows in a tile of about `elements` elements."""
    return max(1, elements // pl.next_power_of_2(width))


def row_sums(partial_sums: Array, batch: int) -> Array:
    """Adds up the programs' partial sums within each batch element, in a fixed order."""
    return partial_sums.reshape(batch, -1, *partial_sums.shape[1:]).sum(1)
