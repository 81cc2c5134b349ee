"""The forward pass: summaries of the pieces if sequences are cut, and then one fused scan."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.card import Card
from pallas_kernels.delta_rule.hopper.horizon import delta_rule_horizon
from pallas_kernels.delta_rule.hopper.pipeline import (
    HALVES,
    HEAD,
    WARPS,
    Inputs,
    Place,
    Range,
    Shared,
    run_roles,
)
from pallas_kernels.delta_rule.hopper.prepare import prepare_range
from pallas_kernels.delta_rule.hopper.scan import Scanner, State
from pallas_kernels.delta_rule.pieces import Summaries, cuts_in_row, join, with_cut
from pallas_kernels.delta_rule.scan import Starts
from pallas_kernels.delta_rule.settings import Settings, Split, choose_settings, choose_split
from pallas_kernels.launch import Index, Output, Ref, launch
from pallas_kernels.sequences import Rows, Sequence, flat_rows, flatten, next_boundary, unflatten
from pallas_kernels.tiles import Span, div, program_index
from pallas_kernels.warpgroup import SIDE, indices, zeros
from pallas_kernels.warpgroup_moves import Window, copy_rows


def forward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None,
    offsets: Array | None,
    *,
    final_state: bool,
    card: Card,
    **options: Any,
) -> tuple[Array, Array | None]:
    batch, length, heads, _ = v.shape
    options["chunk"] = SIDE
    settings = choose_settings(k, v, card=card, **options)
    rows = flat_rows(length, offsets)
    split = choose_split(settings, card, batch, length, None if offsets is None else rows.count)
    inputs, (state,) = Inputs(*flatten(q, k, v, g, beta)), flatten(state)
    starts = Starts(state, None)
    if split.piece < length:
        summaries = _summaries(settings, rows, split.piece, inputs)
        starts = join(settings, rows, split.piece, batch, summaries, state, reverse=False)
    *_, out, last = launch(
        _delta_rule_fused,
        settings,
        rows._replace(has_vectors=False),
        split,
        inputs,
        starts,
        Output.like(inputs.v),
        Output((batch * rows.count, heads, HEAD, HEAD), jnp.float32) if final_state else None,
        programs=heads * split.stretches * batch,
        warps=WARPS,
        mosaic=True,
    )
    return unflatten(batch, out, last)


def _summaries(settings: Settings, rows: Rows, piece: int, inputs: Inputs) -> Summaries:
    tokens, heads, _ = inputs.v.shape
    places = heads * cuts_in_row(rows, piece) * (tokens // rows.length)
    numbers = Output((tokens // piece + 1, heads), jnp.int32)
    states = Output((*numbers.shape, HEAD, HEAD), jnp.float32)
    *_, steps, forgets = launch(
        delta_rule_horizon,
        *(settings, rows, piece, (inputs.k, inputs.g, inputs.beta), numbers, numbers),
        programs=places,
        warps=16,
    )
    *_, summaries = launch(
        _delta_rule_fused_summary,
        *(
            settings,
            rows._replace(has_vectors=False),
            piece,
            places,
            inputs._replace(q=None),
            steps,
        ),
        Summaries(states, states, forgets),
        programs=2 * places,
        warps=WARPS,
        mosaic=True,
    )
    return summaries


def _state_tiles(
    ref: Ref, number: Index, head: Index, half: Index, *, keys_first: bool
) -> list[Window]:
    """A scanner's tiles of the transposed state, in `[.., Hv, K, V]` or in `[.., Hv, V, K]`."""
    if keys_first:
        return [Window(ref, (number, head, i * SIDE, half * SIDE), (3, 2)) for i in HALVES]
    return [Window(ref, (number, head, half * SIDE, i * SIDE), (2, 3)) for i in HALVES]


def _read_state(*place: Any, keys_first: bool) -> State:
    return [tile.read() for tile in _state_tiles(*place, keys_first=keys_first)]


def _write_state(state: State, *place: Any, keys_first: bool) -> None:
    for tile, values in zip(_state_tiles(*place, keys_first=keys_first), state, strict=True):
        tile.write(values)


def _delta_rule_fused(
    settings: Settings,
    rows: Rows,
    split: Split,
    inputs: Inputs,
    starts: Starts,
    out_ref: Ref,
    last_ref: Ref | None,
) -> None:
    head, stretch, row = program_index(
        settings.value_heads, split.stretches, program=lax.axis_index("program")
    )
    first, last = rows.extent(row)

    def boundary(stretch: Index) -> Index:
        """The first start of a piece from that of a stretch on."""

        def within(position: Array) -> Array:
            sequence = rows.sequence_at(row, position)
            end = jnp.minimum(sequence.end, last)
            return jnp.minimum(next_boundary(sequence, position, split.piece), end)

        position = jnp.minimum(
            jnp.maximum(row * rows.length + stretch * split.stretch, first), last
        )
        return lax.cond(position < last, within, lambda x: x, position)

    def piece_end(position: Index) -> Index:
        return jnp.minimum(position + split.piece, rows.sequence_at(row, position).end)

    tokens = Range(boundary(stretch), boundary(stretch + 1), piece_end)

    def scan(shared: Shared, half: Index) -> None:
        def given(sequence: Sequence) -> State:
            if starts.given is None:
                return [zeros() for _ in HALVES]
            return _read_state(starts.given, sequence.number, head, half, keys_first=True)

        def enter(piece: Place) -> State:
            sequence = rows.sequence_at(row, piece.position)
            if starts.joined is None:
                return given(sequence)
            cut = div(piece.position, split.piece)
            return lax.cond(
                piece.position == sequence.start,
                lambda: given(sequence),
                lambda: _read_state(starts.joined, cut, head, half, keys_first=False),
            )

        def save(sequence: Sequence, state: State) -> None:
            _write_state(state, last_ref, sequence.number, head, half, keys_first=True)

        def leave(piece: Place, state: State) -> None:
            if last_ref is not None:
                sequence = rows.sequence_at(row, piece.position)
                pl.when(piece.end == sequence.end)(lambda: save(sequence, state))

        def clear(padding: Span) -> None:
            copy_rows(None, out_ref, (padding.start, head, half * SIDE), padding.count)

        Scanner(shared, tokens, head, half, inputs.v, True, out_ref).run(enter, leave)
        rows.for_each_padding(row, stretch, split.stretch, SIDE, clear)
        if last_ref is not None:
            rows.for_each_empty(row, stretch, split.stretches, lambda x: save(x, given(x)))

    run_roles(inputs, scan, partial(prepare_range, settings, inputs, tokens, head))


def _delta_rule_fused_summary(
    settings: Settings,
    rows: Rows,
    piece: Index,
    places: Index,
    inputs: Inputs,
    steps_ref: Ref,
    out: Summaries,
) -> None:
    """The summaries of `pieces.py`. The first half of the programs finds S₀, and the rest M."""
    place, kind = program_index(places, program=lax.axis_index("program"))
    head, number, row = program_index(settings.value_heads, cuts_in_row(rows, piece), program=place)
    finds_m = kind == 1

    def find_range(_: Sequence, cut: Index) -> tuple[Index, Index]:
        slot = div(cut, piece)
        is_idle = finds_m & (out.forgets[slot, head] == 1)
        return cut - jnp.where(is_idle, 0, steps_ref[slot, head]) * SIDE, cut

    begin, cut = with_cut(
        rows, row, number, piece, find_range, otherwise=(jnp.int32(0), jnp.int32(0))
    )
    tokens, slot = Range(begin, cut, lambda _: cut), div(cut, piece)

    def scan(shared: Shared, half: Index) -> None:
        def enter(_: Place) -> State:
            diagonal = (half * SIDE + indices(0) == i * SIDE + indices(1) for i in HALVES)
            return [jnp.where(x, finds_m.astype(jnp.float32), zeros()) for x in diagonal]

        def leave(_: Place, state: State) -> None:
            lax.cond(
                finds_m,
                lambda: _write_state(state, out.transition, slot, head, half, keys_first=True),
                lambda: _write_state(state, out.offset, slot, head, half, keys_first=False),
            )

        Scanner(shared, tokens, head, half, inputs.v, ~finds_m, None).run(enter, leave)

    run_roles(inputs._replace(q=None), scan, partial(prepare_range, settings, inputs, tokens, head))
