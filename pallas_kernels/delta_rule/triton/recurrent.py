"""The delta rule one token at a time, for decoding.

    S ← exp(g) S      e = β (v − Sᵀk)      o = scale · (Sᵀq + (q·k) e)      S ← S + k ⊗ e

Reading and writing the state is all of the cost. A program takes a block of its columns, with rows
as long as a cache line. Both sums over K come from the old state, so neither waits for the other.
"""

import operator
from dataclasses import dataclass
from functools import reduce

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, flat_rows, flatten, unflatten
from pallas_kernels.common.slots import Slots
from pallas_kernels.common.tiles import Span, block, ceil_div, div, load_float, program_index, store
from pallas_kernels.delta_rule.common.settings import NORM_EPSILON
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import InPlace, Output, Ref, launch

_Parts = list[Array]
# Keys in a part. Triton loads a vector that is shorter than a program straight into the threads
# that use it. A longer one passes through shared memory, and the loads after it wait.
HEIGHT = 64


@dataclass(frozen=True)
class _Settings:
    width: int
    scale: float
    normalize: bool
    is_one_token: bool  # Compiled in, since a loop would add a fifth to the smallest step.


def forward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None,
    offsets: Array | None,
    indices: Array | None = None,
    *,
    scale: float,
    normalize: bool,
    final_state: bool,
    card: Card,
    state_is_spare: bool = False,
) -> tuple[Array, Array | None]:
    batch, length, heads, value_size = v.shape
    rows = flat_rows(length, offsets)
    final = Output((batch * rows.count, heads, k.shape[3], value_size), jnp.float32)
    # Longer rows of the state stream better, once there are programs enough to fill the card.
    is_busy = batch * rows.count * heads >= 4 * card.multiprocessors and k.shape[3] <= 128
    width = min(pl.next_power_of_2(value_size), 64 if is_busy else 32)
    slots = Slots.of(state, final if final_state else None, indices)
    if state_is_spare and final_state and state is not None and state.dtype == final.dtype:
        slots = Slots(None, InPlace(slots.initial), in_place=True)
    inputs = flatten(q, k, v, g, beta)
    *_, slots, out = launch(
        _delta_rule_recurrent,
        _Settings(width, scale, normalize, length == 1),
        rows,
        inputs,
        slots,
        Output.like(inputs[2]),
        programs=ceil_div(value_size, width) * heads * rows.count * batch,
    )
    return *unflatten(batch, out), slots.result(batch)


def _dot(a: _Parts, b: _Parts) -> Array:
    return jnp.sum(reduce(operator.add, map(operator.mul, a, b)), axis=0)


def _delta_rule_recurrent(
    settings: _Settings, rows: Rows, inputs: tuple[Ref, ...], slots: Slots, out_ref: Ref
) -> None:
    q_ref, k_ref, v_ref, g_ref, beta_ref = inputs
    rows = rows._replace(length=1) if settings.is_one_token else rows
    rows = rows._replace(count=1) if rows.offsets is None else rows
    (_, key_heads, key_size), (_, heads, value_size) = k_ref.shape, v_ref.shape
    value_block, head, number, row = program_index(
        ceil_div(value_size, settings.width), heads, rows.count
    )
    key_head, sequence = div(head, heads // key_heads), rows.sequence(row, number)
    height = min(pl.next_power_of_2(key_size), HEIGHT)
    keys = [block(i, height, key_size) for i in range(ceil_div(key_size, height))]
    columns = block(value_block, settings.width, value_size)
    slot = slots.find(sequence.number)

    def step(token: Array, state: _Parts) -> _Parts:
        q, k = ([load_float(ref, token, key_head, part) for part in keys] for ref in (q_ref, k_ref))
        v = load_float(v_ref, token, head, columns)
        g, beta = (ref[token, head].astype(jnp.float32) for ref in (g_ref, beta_ref))
        q_scale, k_scale = (
            lax.rsqrt(_dot(x, x) + NORM_EPSILON) if settings.normalize else 1.0 for x in (q, k)
        )
        state = [part * jnp.exp(g) for part in state]
        # With β used before the sum, the compiler does not put off its load until after it.
        error = k_scale * (beta * v - k_scale * _dot([beta * x[:, None] for x in k], state))
        out = _dot([x[:, None] for x in q], state) + _dot(q, k) * error
        out = slot.output(out * (settings.scale * q_scale))
        store(out_ref, token, head, columns, value=out)
        return [part + x[:, None] * error[None, :] for part, x in zip(state, k, strict=True)]

    state = [jnp.zeros((part.size, columns.size), jnp.float32) for part in keys]
    if slots.source is not None:
        state = [
            load_float(slots.source, slot.index, head, part, columns, where=slot.is_usable)
            for part in keys
        ]
    slot = slots.unless_shared(slot)  # This overlaps with the loads of the state.
    if settings.is_one_token and rows.offsets is None:
        state = step(sequence.start, state)
    else:
        state = lax.fori_loop(sequence.start, sequence.end, step, state)
    if slots.final is not None:
        writes = slot.is_usable
        if writes is None:
            state = [rows.nan_if_refused(row, part) for part in state]
        else:
            writes &= sequence.start < sequence.end
        for part, values in zip(keys, state, strict=True):
            store(slots.final, slot.index, head, part, columns, value=values, where=writes)

    def clear(tokens: Span) -> None:
        blank = rows.nan_if_refused(row, jnp.zeros((tokens.size, columns.size)))
        store(out_ref, tokens, head, columns, value=blank)

    rows.for_each_padding(row, number, ceil_div(rows.length, rows.count), 16, clear)
