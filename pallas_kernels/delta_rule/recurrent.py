"""The delta rule one token at a time, for decoding.

    S ← exp(g) S      e = β (v − Sᵀk)      o = scale · (Sᵀq + (q·k) e)      S ← S + k ⊗ e

Reading and writing the state is all of the cost. A program takes a block of its columns, with rows
as long as a cache line. Both sums over K come from the old state, so neither waits for the other.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.card import Card
from pallas_kernels.delta_rule.settings import NORM_EPSILON
from pallas_kernels.launch import InPlace, Output, Ref, launch
from pallas_kernels.row_tiles import whole_row
from pallas_kernels.sequences import Rows, flat_rows, flatten, unflatten
from pallas_kernels.slots import Slots, unless_padding
from pallas_kernels.tiles import Span, block, ceil_div, div, load_float, program_index, store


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
    keys, columns = whole_row(key_size), block(value_block, settings.width, value_size)
    slot, real = slots.find(sequence.number)

    def step(token: Array, state: Array) -> Array:
        q, k = (load_float(ref, token, key_head, keys) for ref in (q_ref, k_ref))
        v = load_float(v_ref, token, head, columns)
        g, beta = (ref[token, head].astype(jnp.float32) for ref in (g_ref, beta_ref))
        if settings.normalize:
            q, k = (x * lax.rsqrt(jnp.sum(x * x) + NORM_EPSILON) for x in (q, k))
        state *= jnp.exp(g)
        error = beta * (v - jnp.sum(k[:, None] * state, axis=0))
        out = settings.scale * (jnp.sum(q[:, None] * state, axis=0) + jnp.sum(q * k) * error)
        store(out_ref, token, head, columns, value=unless_padding(real, out))
        return state + k[:, None] * error[None, :]

    state = jnp.zeros((keys.size, columns.size), jnp.float32)
    if slots.source is not None:
        state = load_float(slots.source, slot, head, keys, columns, where=real)
    if settings.is_one_token and rows.offsets is None:
        state = step(sequence.start, state)
    else:
        state = lax.fori_loop(sequence.start, sequence.end, step, state)
    if slots.final is not None:
        store(slots.final, slot, head, keys, columns, value=state, where=real)

    def clear(tokens: Span) -> None:
        store(out_ref, tokens, head, columns, value=jnp.zeros((tokens.size, columns.size)))

    rows.for_each_padding(row, number, ceil_div(rows.length, rows.count), 16, clear)
