"""The convolution's forward pass; the package's docstring has the formula."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.activations import activate
from pallas_kernels.common.sequences import Rows, Sequence, flat_rows, flatten, unflatten
from pallas_kernels.common.tiles import Span, ceil_div, load, store
from pallas_kernels.conv.tree import gather_windows
from pallas_kernels.conv.walk import (
    ConvArrays,
    ConvBlock,
    Filter,
    Settings,
    at_own_place,
    choose_settings,
)
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch


def forward(
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array | None,
    offsets: Array | None,
    parents: Array | None,
    *,
    activation: str | None,
    parts: tuple[int, ...],
    final_state: bool,
    card: Card,
) -> tuple[Array | None, ...]:
    """The parts of y, and the final state."""
    batch, length, channels = x.shape
    settings, size = choose_settings(parts, activation, x, card, backward=False)
    rows = flat_rows(length, offsets, parents)
    shape = batch * rows.count, weight.shape[1] - 1, channels
    final = Output(shape, x.dtype) if final_state else None
    x, state = flatten(x, state)
    if parents is not None:
        state = gather_windows(rows, parents, x, state, shape[1]).tokens.reshape(shape)
    inputs = ConvArrays(x, weight, bias, state)
    out = [Output((batch * length, width), x.dtype) for width in parts]
    programs = sum(settings.blocks) * ceil_div(length, size) * batch
    *_, final, out = launch(
        _causal_conv,
        settings,
        rows,
        size,
        inputs,
        final,
        out,
        programs=programs,
        same_bits=max(x.itemsize, weight.itemsize) > 2,  # Products of 16-bit numbers are exact.
    )
    return unflatten(batch, *out, final)


class Walker(NamedTuple):
    """Writes one block of channels of y."""

    settings: Settings
    place: ConvBlock
    x_ref: Ref
    y_ref: Ref
    convolve: Filter

    @classmethod
    def of(
        cls, settings: Settings, place: ConvBlock, inputs: ConvArrays, outputs: list[Ref]
    ) -> "Walker":
        convolve = Filter.read(inputs.weight, inputs.bias, place.channels)
        return cls(settings, place, inputs.x, outputs[place.part], convolve)

    def walk(
        self, start: Index, end: Index, before: list[Array], finish: Callable[[Array], Array]
    ) -> None:
        """The tokens `[start, end)`, which follow those `before`. `finish` maps each result."""
        memory, unroll, place = len(before), self.settings.unroll, self.place

        def step(i: Array, window: list[Array]) -> list[Array]:
            tokens = [start + i * unroll + j for j in range(unroll)]
            loaded = [load(self.x_ref, t, place.channels, where=t < end) for t in tokens]
            for token, x in zip(tokens, loaded, strict=True):
                window = [*window[-memory:], x.astype(jnp.float32)]
                y = finish(activate(self.settings.activation, self.convolve(window))[0])
                store(self.y_ref, token, place.columns, value=y, where=token < end)
            return window[-memory:]

        lax.fori_loop(0, ceil_div(end - start, unroll), step, before)

    def clear_padding(self, rows: Rows, partition: Index, partition_size: Index) -> None:
        def clear(token: Span) -> None:
            blank = rows.nan_if_refused(self.place.row, jnp.zeros(self.settings.width))
            store(self.y_ref, token.start, self.place.columns, value=blank)

        rows.for_each_padding(self.place.row, partition, partition_size, 1, clear)


def _causal_conv(
    settings: Settings,
    rows: Rows,
    partition_size: Index,
    inputs: ConvArrays,
    final_ref: Ref | None,
    outputs: list[Ref],
) -> None:
    def work(place: ConvBlock) -> None:
        walker, channels = Walker.of(settings, place, inputs, outputs), place.channels

        def save_state(sequence: Sequence) -> None:
            for row, token in enumerate(inputs.before(sequence, sequence.end, channels)):
                token = rows.nan_if_refused(place.row, token)
                store(final_ref, sequence.number, row, channels, value=token)

        def walk(sequence: Sequence, start: Index, end: Index, _: None) -> None:
            walker.walk(start, end, inputs.before(sequence, start, channels), lambda y: y)
            if final_ref is not None:
                pl.when(end == sequence.end)(lambda: save_state(sequence))

        rows.fold_overlaps(place.row, place.partition, partition_size, walk, None)
        walker.clear_padding(rows, place.partition, partition_size)
        if final_ref is not None:
            rows.for_each_empty(place.row, place.partition, place.partitions, save_state)

    at_own_place(settings, ceil_div(rows.length, partition_size), work)
