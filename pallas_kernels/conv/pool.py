"""The convolution's forward pass on a server's pool.

The program that overwrites a slot must be the only one that reads it. So each sequence has a
program for its first segment, which also writes all of its states: they are copies of inputs.
Further programs take the other segments of long sequences.

For speculative decoding, a slot has a further column for each draft. A step leaves in it the last
W − 2 tokens before its own, and then its own. The state after its token t so starts at column t,
where the next step reads it if t + 1 tokens were accepted.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.sequences import Rows, Sequence, flat_rows, flatten, unflatten
from pallas_kernels.common.slots import Slot, SlotIndices, Slots
from pallas_kernels.common.state_buffers import StateBuffers
from pallas_kernels.common.tiles import ceil_div, load, pick, sync_threads
from pallas_kernels.conv.forward import Walker
from pallas_kernels.conv.state import StateLayout, held, history
from pallas_kernels.conv.walk import ConvArrays, ConvBlock, Settings, at_own_place, choose_settings
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch


@dataclass(frozen=True)
class PoolLayout:
    state: StateLayout
    drafts: int  # The columns that follow the state's.


class Partitions(NamedTuple):
    size: Index
    count: Index  # In a row: one for each sequence's first segment, and then the others.


def forward_in_pool(
    x: Array,
    weight: Array,
    bias: Array | None,
    pool: Array,
    offsets: Array | None,
    indices: SlotIndices,
    accepted: Array | None = None,
    *,
    activation: str | None,
    parts: tuple[int, ...],
    card: Card,
    first: int = 0,
    channels_first: bool = False,
) -> tuple[Array | None, ...]:
    """The parts of y, and the pool.

    The pool is `[P, columns, C]`, or with `channels_first` `[P, C, columns]`. Or it is
    `[P, W − 1, groups, size]`, of which x has a run of channels in each group, from `first` on.
    """
    (batch, length, channels), memory = x.shape, weight.shape[1] - 1
    settings, partition_size = choose_settings(parts, activation, x, card, backward=False)
    rows, columns = flat_rows(length, offsets), pool.shape[1 + channels_first]
    layout = StateLayout(memory, 1, columns) if channels_first else StateLayout(memory, channels)
    if pool.ndim == 4:
        groups, size = pool.shape[2:]
        layout = StateLayout(memory, groups * size, 1, first, channels // groups, size)
    has_more = offsets is not None or length > partition_size
    partitions = Partitions(
        partition_size, rows.count + has_more * ceil_div(length, partition_size)
    )
    *_, buffers, outputs = launch(
        _causal_conv_in_pool,
        settings,
        PoolLayout(layout, columns - memory),
        rows,
        partitions,
        ConvArrays(x.reshape(-1, channels), weight, bias),
        Slots.of(rows, indices, pool),
        *flatten(accepted),
        StateBuffers.of_pool(pool),
        [Output((batch * length, size), x.dtype) for size in parts],
        programs=sum(settings.blocks) * partitions.count * batch,
        same_bits=True,
    )
    return *unflatten(batch, *outputs), buffers.result(pool)


def _causal_conv_in_pool(
    settings: Settings,
    pool: PoolLayout,
    rows: Rows,
    partitions: Partitions,
    inputs: ConvArrays,
    slots: Slots,
    accepted_ref: Ref | None,
    buffers: StateBuffers,
    outputs: list[Ref],
) -> None:
    layout, memory = pool.state, pool.state.tokens

    def find(sequence: Sequence) -> tuple[Slot, Index]:
        """The sequence's slot, and the column at which its state starts."""
        slot = slots.find(sequence.number)
        if accepted_ref is None:
            return slot, 0
        accepted, length = accepted_ref[sequence.number], sequence.end - sequence.start
        fits = (accepted > 0) & (jnp.maximum(accepted, length) <= pool.drafts + 1)
        return slot._replace(is_usable=slot.is_usable & fits), pick(fits, accepted - 1, 0)

    def work(place: ConvBlock) -> None:
        walker, channels = Walker.of(settings, place, inputs, outputs), place.channels

        def first_segment() -> None:
            sequence = rows.sequence(place.row, place.partition)
            slot, column = find(sequence)
            past = layout.read(buffers.final, slot.source, channels, slot.reads, column)
            slot = slots.unless_shared(slot)
            end = jnp.minimum(sequence.start + partitions.size, sequence.end)
            walker.walk(sequence.start, end, past, slot.output)

            def write(tokens: Index, index: Index) -> None:
                position = sequence.start + tokens
                window = history(walker.x_ref, held(past), sequence, position, channels, memory)
                layout.write(buffers.final, index, channels, window)

            def write_drafts(length: Index, index: Index) -> None:
                tokens = [
                    load(walker.x_ref, sequence.start + t, channels, where=t < length)
                    for t in range(pool.drafts + 1)
                ]
                layout.write(buffers.final, index, channels, past[1:], length > 0)
                for t, token in enumerate(tokens):
                    layout.write(
                        buffers.final, index, channels, [token], t < length, memory - 1 + t
                    )

            sync_threads()
            length = sequence.end - sequence.start
            slots.for_each_write(slot, length, write if accepted_ref is None else write_drafts)

        def later_segment(sequence: Sequence, start: Index) -> None:
            slot = slots.unless_shared(find(sequence)[0])
            before = inputs.before(sequence, start, channels)
            end = jnp.minimum(start + partitions.size, sequence.end)
            walker.walk(start, end, before, slot.output)

        def later_segments() -> None:
            partition = place.partition - rows.count
            rows.visit_boundary(place.row, partition, partitions.size, later_segment)
            walker.clear_padding(rows, partition, partitions.size)

        lax.cond(place.partition < rows.count, first_segment, later_segments)

    at_own_place(settings, partitions.count, work)
