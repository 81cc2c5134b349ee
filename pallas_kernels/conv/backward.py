"""The convolution's backward pass.

    dp[t] = dy[t] · f'(p[t])          dx[u] = Σ_j weight[W−1−j] · dp[u + j]
    d weight[w] = Σ_t dp[t] · x[t − (W−1) + w]

A program walks forwards and finishes dx[t − (W−1)] at token t, so it goes W−1 tokens past its
partition. Before a sequence's start, that "dx" is the gradient of the initial state.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.activations import activate
from pallas_kernels.common.row_tiles import row_sums
from pallas_kernels.common.sequences import Rows, Sequence, flat_rows, flatten, unflatten
from pallas_kernels.common.tiles import Span, ceil_div, load, load_float, store
from pallas_kernels.conv.tree import gather_windows, scatter_gradients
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


def backward(
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array | None,
    offsets: Array | None,
    parents: Array | None,
    *cotangents: Array | None,
    activation: str | None,
    parts: tuple[int, ...],
    final_state: bool,
    card: Card,
) -> tuple[Array | None, ...]:
    batch, length, _ = x.shape
    settings, size = choose_settings(parts, activation, x, card, backward=True)
    partitions = batch * ceil_div(length, size)
    x, state, *d_parts, d_final = flatten(x, state, *cotangents)
    rows, given, memory = flat_rows(length, offsets, parents), state, weight.shape[1] - 1
    if parents is not None:
        windows = gather_windows(rows, parents, x, given, memory)
        state = windows.tokens.reshape(parents.size, memory, -1)
    inputs = ConvArrays(x, weight, bias, state)
    d_weight = Output((partitions, *weight.shape), jnp.float32)
    d_bias = None if bias is None else Output((partitions, *bias.shape), jnp.float32)
    out = ConvArrays(
        Output.like(x), d_weight, d_bias, None if state is None else Output.like(state)
    )
    programs = sum(settings.blocks) * partitions
    *_, out = launch(
        _causal_conv_backward,
        settings,
        rows,
        size,
        inputs,
        d_parts,
        d_final,
        out,
        programs=programs,
    )
    dx, d_state = out.x, out.state
    if parents is not None:
        d_windows = windows._replace(tokens=d_state.reshape(windows.tokens.shape))
        dx, d_state = scatter_gradients(rows, d_windows, dx, given, memory)
    dx, d_state = unflatten(batch, dx, d_state)
    bias_sums = None if bias is None else row_sums(out.bias, batch)
    return dx, row_sums(out.weight, batch), bias_sums, d_state


def _causal_conv_backward(
    settings: Settings,
    rows: Rows,
    partition_size: Index,
    inputs: ConvArrays,
    d_parts: list[Ref],
    d_final: Ref | None,
    out: ConvArrays,
) -> None:
    memory, unroll = inputs.weight.shape[1] - 1, settings.unroll
    zero = jnp.zeros(settings.width)

    def work(place: ConvBlock) -> None:
        channels, dy_ref = place.channels, d_parts[place.part]
        convolve = Filter.read(inputs.weight, inputs.bias, channels)
        blank = rows.nan_if_refused(place.row, zero)

        def finish(sequence: Sequence, start: Index, end: Index, token: Index, dx: Array) -> None:
            """Writes the gradient of a token, which may be one of the initial state."""
            if d_final is not None:
                row = token - sequence.end + memory
                kept = (row >= 0) & (row < memory)
                dx += load_float(
                    d_final, sequence.number, jnp.maximum(row, 0), channels, where=kept
                )
            own = (start <= token) & (token < end)
            store(out.x, jnp.maximum(token, 0), channels, value=dx, where=own)
            if out.state is not None:
                row, given = token - start + memory, (start == sequence.start) & (token < start)
                store(out.state, sequence.number, row, channels, value=dx, where=given)

        def walk(sequence: Sequence, start: Index, end: Index, sums: list[Array]) -> list[Array]:
            last = jnp.minimum(end + memory, sequence.end)

            def step(i: Array, carry: tuple[list[Array], ...]) -> tuple[list[Array], ...]:
                window, slopes, sums = carry
                tokens = [start + i * unroll + j for j in range(unroll)]
                xs = [load(inputs.x, t, channels, where=t < last) for t in tokens]
                dys = [load(dy_ref, t, place.columns, where=t < last) for t in tokens]
                for token, x, dy in zip(tokens, xs, dys, strict=True):
                    window = [*window[-memory:], x.astype(jnp.float32)]
                    dp = dy.astype(jnp.float32) * activate(settings.activation, convolve(window))[1]
                    slopes = [*slopes[-memory:], dp]
                    dx = Filter(convolve.taps[::-1], 0.0)(slopes)
                    finish(sequence, start, end, token - memory, dx)
                    own = jnp.where(token < end, dp, 0.0)
                    terms: list[Array | float] = [*window, 1.0]
                    sums = [total + own * x for total, x in zip(sums, terms, strict=True)]
                return window[-memory:], slopes[-memory:], sums

            window = inputs.before(sequence, start, channels)
            steps = ceil_div(end - start + memory, unroll)
            return lax.fori_loop(0, steps, step, (window, [zero] * memory, sums))[2]

        def pass_through(sequence: Sequence) -> None:
            for back in range(1, memory + 1):
                finish(sequence, sequence.start, sequence.start, sequence.start - back, blank)

        def clear(token: Span) -> None:
            store(out.x, token.start, channels, value=blank)

        *d_taps, d_bias = rows.fold_overlaps(
            place.row, place.partition, partition_size, walk, [blank] * (memory + 2)
        )
        number = place.row * place.partitions + place.partition
        for tap, total in enumerate(d_taps):
            store(out.weight, number, channels, tap, value=total)
        if out.bias is not None:
            store(out.bias, number, channels, value=d_bias)
        rows.for_each_padding(place.row, place.partition, partition_size, 1, clear)
        if out.state is not None:
            rows.for_each_empty(place.row, place.partition, place.partitions, pass_through)

    at_own_place(settings, ceil_div(rows.length, partition_size), work)
