"""The convolution over a prefix tree, as one over packed sequences with initial states.

A sequence's *window* is the W−1 tokens before it. Each is a token of an ancestor, or of the root's
initial state. One kernel gathers the windows, and another adds their gradients back.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.sequences import Rows, flatten
from pallas_kernels.common.tiles import (
    Span,
    block,
    ceil_div,
    div,
    iota,
    load,
    load_float,
    pick,
    program_index,
    store,
)
from pallas_kernels.runtime.launch import Index, InPlace, Output, Ref, launch

_WIDTH = 256  # Channels that a program takes.
_COMPARED = 32  # Window tokens that are read at a time.


class Windows(NamedTuple):
    """A launch argument. Token j of sequence n's window or state is entry `n·(W−1) + j`."""

    tokens: Ref  # In float32: [entries, C]
    sources: Ref  # The place of each in x, or `−1 − entry` for a token of the initial states.


def gather_windows(rows: Rows, parents: Array, x: Array, state: Array | None, size: int) -> Windows:
    """x and the states are flat, and a window has `size` tokens."""
    entries, channels = parents.size * size, x.shape[1]
    out = Windows(Output((entries, channels), jnp.float32), Output((entries,), jnp.int32))
    programs, arrays = entries * ceil_div(channels, _WIDTH), flatten(parents, state)
    return launch(_causal_conv_windows, rows, size, x, *arrays, out, programs=programs)[-1]


def scatter_gradients(
    rows: Rows, d_windows: Windows, dx: Array, state: Array | None, size: int
) -> tuple[Array, Array | None]:
    """dx with the windows' gradients added, and the initial states' gradient."""
    shape = entries, channels = d_windows.tokens.shape
    d_state = None if state is None else Output(shape, state.dtype)
    *_, dx, found = launch(
        _causal_conv_window_gradients,
        rows.count * size,
        d_windows,
        InPlace(dx),
        d_state,
        programs=entries * ceil_div(channels, _WIDTH),
    )
    return dx, None if state is None else found.reshape(state.shape)


def _place(channels: int) -> tuple[Span, Index]:
    number, entry = program_index(ceil_div(channels, _WIDTH))
    return block(number, _WIDTH, channels), entry


def _causal_conv_windows(
    rows: Rows, size: Index, x: Ref, parents: Ref, state: Ref | None, out: Windows
) -> None:
    channels, entry = _place(x.shape[1])

    def climb(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """The token lies `back` places before the start of sequence `number`."""
        _, number, back = carry
        return number, rows.parent_of(parents, number), back - rows.length_of(number)

    own = div(entry, size)
    start = own, rows.parent_of(parents, own), (own + 1) * size - entry
    number, _, back = lax.while_loop(lambda x: (x[1] >= 0) & (x[2] > 0), climb, start)
    row, is_given = rows.row_of(number), back > 0
    place = pick(is_given, 0, rows.offset(row, number - row * rows.count) - back)
    given = pick(is_given, (number + 1) * size - back, 0)
    token = load_float(x, place, channels, where=~is_given)
    if state is not None:
        token += load_float(state, given, channels, where=is_given)
    store(out.tokens, entry, channels, value=token)
    store(out.sources, entry, value=pick(is_given, -1 - given, place), where=channels.start == 0)


def _causal_conv_window_gradients(
    in_row: Index, d_windows: Windows, dx: Ref, d_state: Ref | None
) -> None:
    """The first entry that has a source adds up all that have it, so the order is fixed."""
    channels, entry = _place(dx.shape[1])
    source, first = d_windows.sources[entry], div(entry, in_row) * in_row

    def add(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        span = Span(first + i * _COMPARED, _COMPARED, in_row - i * _COMPARED)
        is_same = span.exists() & (load(d_windows.sources, span) == source)
        parts = load(d_windows.tokens, span, channels, where=is_same[:, None])
        earliest = jnp.min(jnp.where(is_same, span.start + iota((_COMPARED,), 0), carry[1]))
        return carry[0] + jnp.sum(parts, axis=0), jnp.minimum(earliest, carry[1])

    total, earliest = lax.fori_loop(0, ceil_div(in_row, _COMPARED), add, (jnp.zeros(_WIDTH), entry))
    place, adds = jnp.maximum(source, 0), (source >= 0) & (earliest == entry)
    store(
        dx, place, channels, value=total + load_float(dx, place, channels, where=adds), where=adds
    )
    if d_state is not None:
        store(d_state, entry, channels, value=jnp.where(source == -1 - entry, total, 0.0))
