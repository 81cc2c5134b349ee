"""A layer's decode step between its projections, in one kernel.

    q, k, v ← silu(conv(q, k, v))       β = beta_scale · sigmoid(b)       g ← its activation
    o = the recurrent delta rule        y = norm_weight · o · rsqrt(mean(o²) + eps) · f(z)

The norm needs a whole head, so a program takes one value head of one sequence. But the value heads
of a key head share the convolution's state of q and k. Where that is overwritten in place, one
program takes them all in turn.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.activations import activate, sigmoid
from pallas_kernels.common.row_tiles import whole_row
from pallas_kernels.common.sequences import Rows, flat_rows, flatten, unflatten
from pallas_kernels.common.slots import SlotIndices, Slots
from pallas_kernels.common.state_buffers import StateBuffers
from pallas_kernels.common.tiles import (
    Span,
    ceil_div,
    div,
    iota,
    load_float,
    pick,
    program_index,
    store,
    sync_threads,
)
from pallas_kernels.conv.state import StateLayout
from pallas_kernels.conv.walk import Filter
from pallas_kernels.delta_rule.common.gates import Gates
from pallas_kernels.delta_rule.common.states import StateOrder, StateTile
from pallas_kernels.delta_rule.recurrent.kernel import DecodeToken
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

LARGEST_STATE = 128 * 256
"""The elements of a head's state that fit a program's registers, with sizes as powers of two."""

MOST_STATES = 2048
"""With more, the launches that this kernel saves cost less than its slower pass over the states."""

ConvLayout = Literal["by key head", "joined", "transposed"]
"""A sequence's `[W − 1, Hk, 2K + GV]`, `[W − 1, C]`, or `[C, W]` with one older token."""


_Carry = tuple[Array, list[list[Array]]]  # The rule's state, and the convolutions' last tokens.
_BY_TOKEN = "q", "k", "v", "z", "b", "g"


class MixerInputs(NamedTuple):
    """A layer's projections and weights. If k is None, q and `q_conv` have all C channels."""

    q: Ref  # [B, T, Hk · K]
    k: Ref
    v: Ref
    z: Ref  # [B, T, Hv, V]
    b: Ref  # [B, T, Hv]
    g: Ref  # Raw: [B, T, Hv] or [B, T, Hv, K]
    q_conv: Ref  # [Hk · K, W]
    k_conv: Ref
    v_conv: Ref
    a_log: Ref
    dt_bias: Ref
    norm_weight: Ref

    @property
    def convolutions(self) -> list[tuple[Ref, Ref]]:
        """q, k and v, each with its weight."""
        return [(self.q, self.q_conv), (self.k, self.k_conv), (self.v, self.v_conv)]


@dataclass(frozen=True)
class MixerOptions:
    key_size: int
    beta_scale: float
    lower_bound: float | None
    eps: float
    activation: str


@dataclass(frozen=True)
class _Settings:
    options: MixerOptions
    order: StateOrder
    key_heads: int
    in_turn: int  # A program's value heads.
    firsts: tuple[int, ...]  # Of q, k and v among their array's channels.
    layouts: tuple[StateLayout, ...]
    is_one_token: bool


def suits_one_kernel(states: int, key_size: int, value_size: int) -> bool:
    """`states` counts the value heads of all sequences. A symbolic count may be any number."""
    elements = pl.next_power_of_2(key_size) * pl.next_power_of_2(value_size)
    return elements <= LARGEST_STATE and isinstance(states, int) and states <= MOST_STATES


def forward(
    inputs: MixerInputs,
    states: tuple[Array, Array],
    offsets: Array | None,
    indices: SlotIndices | None,
    *,
    mixer: MixerOptions,
    conv_layout: ConvLayout,
    card: Card,
    spare: tuple[bool, bool] = (False, False),
) -> tuple[Array | None, ...]:
    """y, and the convolution's and the rule's states. Those are `[B, N, ...]`, or pools."""
    (batch, length, heads, value_size), key_size = inputs.z.shape, mixer.key_size
    rows, values = flat_rows(length, offsets), heads * value_size
    keys = inputs.q.shape[2] if inputs.k is not None else (inputs.q.shape[2] - values) // 2
    finals = Output.like(states[0]), Output(states[1].shape, jnp.float32)
    buffers = [
        StateBuffers.of_pool(x) if indices else StateBuffers.of(x, final).recycled(is_spare)
        for x, final, is_spare in zip(states, finals, spare, strict=True)
    ]
    settings = _Settings(
        mixer,
        StateOrder(key_size, value_size, False),
        keys // key_size,
        heads * key_size // keys if buffers[0].in_place else 1,
        (0, keys, 2 * keys) if inputs.k is None else (0, 0, 0),
        _layouts(conv_layout, inputs.q_conv.shape[1], keys // key_size, (keys, keys, values)),
        length == 1,
    )
    flat = inputs._replace(**{x: flatten(getattr(inputs, x))[0] for x in _BY_TOKEN})
    elements = pl.next_power_of_2(key_size) * pl.next_power_of_2(value_size)
    slots, out = Slots.of(rows, indices, states[1]), Output(flat.z.shape, inputs.q.dtype)
    programs, warps = heads // settings.in_turn * rows.count * batch, max(elements // 4096, 4)
    *_, buffers, y = launch(
        _mixer_step, settings, rows, flat, slots, buffers, out, programs=programs, warps=warps
    )
    return *unflatten(batch, y), *(x.result(like) for x, like in zip(buffers, states, strict=True))


def _layouts(
    conv_layout: ConvLayout, taps: int, key_heads: int, parts: tuple[int, ...]
) -> tuple[StateLayout, ...]:
    channels, firsts = sum(parts), (0, parts[0], parts[0] + parts[1])
    if conv_layout == "joined":
        return tuple(StateLayout(taps - 1, channels, first=x) for x in firsts)
    if conv_layout == "transposed":
        return tuple(StateLayout(taps, 1, taps, x * taps) for x in firsts)
    return tuple(
        StateLayout(taps - 1, channels, 1, *(x // key_heads for x in (first, size, channels)))
        for first, size in zip(firsts, parts, strict=True)
    )


class _Convolution(NamedTuple):
    """The convolution of one head of q, k or v."""

    x_ref: Ref
    columns: Span  # In x.
    channels: Span  # Among those of q, of k or of v.
    convolve: Filter
    layout: StateLayout

    @classmethod
    def of(cls, settings: _Settings, inputs: MixerInputs, part: int, head: Index) -> "_Convolution":
        size = settings.order.value_size if part == 2 else settings.order.key_size
        channels, own = whole_row(size)._replace(start=head * size), part * (inputs.k is not None)
        columns = channels._replace(start=settings.firsts[part] + channels.start)
        # Given vectors, Triton would load them again in every thread that needs the result.
        taps = inputs.q_conv.shape[1]
        x_ref, weight_ref = inputs.convolutions[own]
        tile = load_float(weight_ref, columns, whole_row(taps))
        by_tap = [jnp.sum(jnp.where(iota(tile.shape, 1) == i, tile, 0.0), 1) for i in range(taps)]
        convolve = Filter(by_tap, 0.0)
        return cls(x_ref, columns, channels, convolve, settings.layouts[part])

    def step(self, token: Index, past: list[Array]) -> tuple[Array, list[Array]]:
        window = [*past, load_float(self.x_ref, token, self.columns)]
        return activate("silu", self.convolve(window[-len(self.convolve.taps) :]))[0], window[1:]


def _mixer_step(
    settings: _Settings,
    rows: Rows,
    inputs: MixerInputs,
    slots: Slots,
    buffers: list[StateBuffers],
    y_ref: Ref,
) -> None:
    rows = rows._replace(length=1) if settings.is_one_token else rows
    rows = rows._replace(count=1) if rows.offsets is None else rows
    (conv, recurrent), order, options = buffers, settings.order, settings.options
    heads, in_turn = y_ref.shape[1], settings.in_turn
    turn, number, row = program_index(heads // in_turn, rows.count)
    key_head = div(turn * in_turn, heads // settings.key_heads)
    sequence = rows.sequence(row, number)
    keys, columns = whole_row(order.key_size), whole_row(order.value_size)
    gates = Gates(inputs.g, inputs.a_log, inputs.dt_bias)

    def read_past(x: _Convolution) -> list[Array]:
        return x.layout.read(conv.source, slot.source, x.channels, slot.reads)

    slot = slots.find(sequence.number)
    shared = [_Convolution.of(settings, inputs, part, key_head) for part in range(2)]
    shared_past = list(map(read_past, shared))
    slot = slots.unless_shared(slot)

    def run_head(head: Index) -> None:
        convolutions = [*shared, _Convolution.of(settings, inputs, 2, head)]
        tile = StateTile(order, head, keys, columns)

        def save(carry: _Carry, index: Index, writes: Array | None) -> None:
            @pl.when(writes is None or writes)
            def _() -> None:
                state, pasts = carry
                if slots.indices is None:
                    state, pasts = jax.tree.map(partial(rows.nan_if_refused, row), carry)
                tile.write(recurrent.final, index, state)
                for x, past in zip(convolutions, pasts, strict=True):
                    x.layout.write(conv.final, index, x.channels, past)

        def step(at: Index, carry: _Carry) -> _Carry:
            (q, k, v), pasts = zip(
                *(x.step(at, past) for x, past in zip(convolutions, carry[1], strict=True)),
                strict=True,
            )
            g = gates.read(options.lower_bound, at, head, keys)
            beta = options.beta_scale * sigmoid(load_float(inputs.b, at, head))
            gate = activate(options.activation, load_float(inputs.z, at, head, columns))[0]
            gate *= load_float(inputs.norm_weight, columns)
            (state,), out = DecodeToken([q], [k], v, [g.value], beta).step(
                [carry[0]], scale=order.key_size**-0.5, normalize=True
            )
            out *= lax.rsqrt(jnp.sum(out * out) / order.value_size + options.eps)
            store(y_ref, at, head, columns, value=slot.output(out * gate))
            if slots.is_by_token:
                save((state, list(pasts)), *slots.target(slot, at - sequence.start))
            return state, list(pasts)

        state = tile.read(recurrent.source, slot.source, slot.reads)
        carry = state, [*shared_past, read_past(convolutions[2])]
        sync_threads()  # Several threads may read an element that one overwrites.
        if settings.is_one_token and rows.offsets is None:
            carry = step(sequence.start, carry)
        else:
            end = sequence.end
            if slot.is_usable is not None:
                end = pick(slot.is_usable, end, sequence.start)
                pl.loop(end, sequence.end)(lambda at: fill(at, head, slot.output(zeros)))
            carry = lax.fori_loop(sequence.start, end, step, carry)
        if not slots.is_by_token:
            save(carry, *slots.target(slot))

    def fill(token: Index, head: Index, value: Array) -> None:
        store(y_ref, token, head, columns, value=value)

    def clear(token: Span) -> None:
        for_each_head(lambda head: fill(token.start, head, rows.nan_if_refused(row, zeros)))

    def for_each_head(visit: Callable[[Index], None]) -> None:
        pl.loop(0, in_turn)(lambda member: visit(turn * in_turn + member))

    zeros = jnp.zeros(columns.size, jnp.float32)
    for_each_head(run_head)
    rows.for_each_padding(row, number, ceil_div(rows.length, rows.count), 1, clear)
