"""The convolution's forward pass on a server's pool.

The program that overwrites a slot must be the only one that reads it. So each sequence has a
program for its first segment, which also writes all of its states: they are copies of inputs.
Further programs take the other segments of long sequences.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.sequences import Rows, Sequence, flat_rows, flatten, unflatten
from pallas_kernels.common.slots import SlotIndices, Slots
from pallas_kernels.common.stored import Stored
from pallas_kernels.common.tiles import ceil_div, sync_threads
from pallas_kernels.conv.forward import Walker
from pallas_kernels.conv.walk import (
    ConvBlock,
    Settings,
    StateLayout,
    at_own_place,
    choose_settings,
    held,
    history,
)
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch


def forward_in_pool(
    x: Array,
    weight: Array,
    bias: Array | None,
    pool: Array,
    offsets: Array | None,
    *indices: Array | None,
    activation: str | None,
    parts: tuple[int, ...],
    card: Card,
    first: int = 0,
) -> tuple[Array | None, ...]:
    """The parts of y, and the pool.

    The pool is `[P, W − 1, C]`. Or it is `[P, W − 1, groups, size]`, of which x has a run of
    channels in each group, from `first` on.
    """
    batch, length, channels = x.shape
    settings, stretch_size = choose_settings(parts, activation, x, card, backward=False)
    rows = flat_rows(length, offsets)
    layout = StateLayout(pool.shape[1], channels)
    if pool.ndim == 4:
        groups, size = pool.shape[2:]
        layout = StateLayout(pool.shape[1], groups * size, 1, first, channels // groups, size)
    has_more = offsets is not None or length > stretch_size
    stretches = rows.count + has_more * ceil_div(length, stretch_size)
    *_, stored, outputs = launch(
        _causal_conv_in_pool,
        *(settings, layout, rows, (stretch_size, stretches)),
        (*flatten(x), weight, bias),
        Slots.of(rows, SlotIndices(*indices), pool),
        Stored.of_pool(pool),
        [Output((batch * length, size), x.dtype) for size in parts],
        programs=sum(settings.blocks) * stretches * batch,
    )
    return *unflatten(batch, *outputs), stored.result(pool)


def _causal_conv_in_pool(
    settings: Settings,
    layout: StateLayout,
    rows: Rows,
    sizes: tuple[Index, Index],
    inputs: tuple[Ref, ...],
    slots: Slots,
    stored: Stored,
    outputs: list[Ref],
) -> None:
    (stretch_size, stretches), memory = sizes, layout.tokens

    def work(place: ConvBlock) -> None:
        walker, channels = Walker.of(settings, place, inputs, outputs), place.channels

        def first_segment() -> None:
            sequence = rows.sequence(place.row, place.stretch)
            slot = slots.find(sequence.number)
            past = layout.read(stored.final, slot.source, channels, slot.reads)
            slot = slots.unless_shared(slot)
            end = jnp.minimum(sequence.start + stretch_size, sequence.end)
            walker.walk(sequence.start, end, past, slot.output)

            def write(tokens: Index, index: Index) -> None:
                position = sequence.start + tokens
                window = history(walker.x_ref, held(past), sequence, position, channels, memory)
                layout.write(stored.final, index, channels, window)

            sync_threads()
            slots.for_each_write(slot, sequence.end - sequence.start, write)

        def later_segment(sequence: Sequence, start: Index) -> None:
            slot = slots.unless_shared(slots.find(sequence.number))
            before = history(walker.x_ref, None, sequence, start, channels, memory)
            walker.walk(start, jnp.minimum(start + stretch_size, sequence.end), before, slot.output)

        def later_segments() -> None:
            stretch = place.stretch - rows.count
            rows.with_cut(place.row, stretch, stretch_size, later_segment)
            walker.clear_padding(rows, stretch, stretch_size)

        lax.cond(place.stretch < rows.count, first_segment, later_segments)

    at_own_place(settings, stretches, work)
