"""The convolution's forward pass; the package's docstring has the formula."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.activations import activate
from pallas_kernels.common.sequences import Rows, Sequence, flat_rows, flatten, unflatten
from pallas_kernels.common.slots import Slot, Slots
from pallas_kernels.common.tiles import Span, ceil_div, load, store
from pallas_kernels.conv.walk import (
    ConvBlock,
    Filter,
    Settings,
    at_own_place,
    choose_settings,
    history,
)
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch


def forward(
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array | None,
    offsets: Array | None,
    indices: Array | None = None,
    *,
    activation: str | None,
    parts: tuple[int, ...],
    final_state: bool,
    card: Card,
) -> tuple[Array | None, ...]:
    """The parts of y, and the final state or the pool."""
    batch, length, channels = x.shape
    settings, stretch_size = choose_settings(parts, activation, x, card, backward=False)
    if indices is not None:
        stretch_size = length  # The program that overwrites a slot must be the one that reads it.
    rows = flat_rows(length, offsets)
    final = Output((batch * rows.count, weight.shape[1] - 1, channels), x.dtype)
    *_, slots, outputs = launch(
        _causal_conv,
        settings,
        rows,
        stretch_size,
        (*flatten(x), weight, bias),
        Slots.of(state, final if final_state else None, indices),
        [Output((batch * length, size), x.dtype) for size in parts],
        programs=sum(settings.blocks) * ceil_div(length, stretch_size) * batch,
    )
    return *unflatten(batch, *outputs), slots.result(batch)


def _causal_conv(
    settings: Settings,
    rows: Rows,
    stretch_size: Index,
    inputs: tuple[Ref, ...],
    slots: Slots,
    outputs: list[Ref],
) -> None:
    x_ref, weight_ref, bias_ref = inputs
    memory, unroll = weight_ref.shape[1] - 1, settings.unroll

    def work(place: ConvBlock) -> None:
        y_ref, channels = outputs[place.part], place.channels
        convolve = Filter.read(weight_ref, bias_ref, channels)

        def before(sequence: Sequence, position: Index) -> list[Array]:
            slot = slots.find(sequence.number).index
            return history(x_ref, slots.source, slot, sequence, position, channels, memory)

        def save_state(sequence: Sequence, slot: Slot) -> None:
            for row, token in enumerate(before(sequence, sequence.end)):
                token = rows.nan_if_refused(place.row, token)
                store(slots.final, slot.index, row, channels, value=token, where=slot.is_usable)

        def pass_through(sequence: Sequence) -> None:
            save_state(sequence, slots.find(sequence.number))

        def walk(sequence: Sequence, start: Index, end: Index, _: None) -> None:
            slot = slots.unless_shared(slots.find(sequence.number))

            def step(i: Array, window: list[Array]) -> list[Array]:
                tokens = [start + i * unroll + j for j in range(unroll)]
                loaded = [load(x_ref, token, channels, where=token < end) for token in tokens]
                for token, x in zip(tokens, loaded, strict=True):
                    window = [*window[-memory:], x.astype(jnp.float32)]
                    y = slot.output(activate(settings.activation, convolve(window))[0])
                    store(y_ref, token, place.columns, value=y, where=token < end)
                return window[-memory:]

            lax.fori_loop(0, ceil_div(end - start, unroll), step, before(sequence, start))
            if slots.final is not None:
                pl.when(end == sequence.end)(lambda: save_state(sequence, slot))

        def clear(token: Span) -> None:
            blank = rows.nan_if_refused(place.row, jnp.zeros(settings.width))
            store(y_ref, token.start, place.columns, value=blank)

        rows.fold_overlaps(place.row, place.stretch, stretch_size, walk, None)
        rows.for_each_padding(place.row, place.stretch, stretch_size, 1, clear)
        if slots.final is not None and slots.indices is None:
            rows.for_each_empty(place.row, place.stretch, place.stretches, pass_through)

    at_own_place(settings, rows, stretch_size, work)
