"""The last kernel of the backward pass: dq, dk, dg and dβ, for all chunks at once.

With `M = lower(dO Eᵀ)`, `N = −strict_lower(dV Eᵀ)`, and D the decay between two tokens:

    X = exp(G) ∘ dO Sᵀ + Σ_j M[i,j] β[j] K[j] ∘ D           dQ = X            what the queries read
    Y = −exp(G) ∘ dV Sᵀ + Σ_j N[i,j] β[j] K[j] ∘ D          dK = Y + β ∘ Z    what the keys read
    Z = exp(G_last − G) ∘ E dS'ᵀ + Σ_i (M[i,j] Q[i] + N[i,j] K[i]) ∘ D        what they write

    dG = Q ∘ X + K ∘ Y − β ∘ K ∘ Z                          dβ = row_sums(K ∘ Z)

and dG's last row also gets `row_sums(dS' ∘ S')`. dg is dG summed from the end, in which each pair
of tokens cancels outside itself. So dG takes its factors as they were rounded for the products.
Where β is not small, dβ comes from `β ∘ dβ = row_sums(E ∘ dV)`, which cancels less.

A program takes one chunk of one value head, and a block of its channels at a time. Registers are
what it lacks, so M and N wait in memory, and the gates are read again for their slopes.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.row_tiles import row_sums
from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import (
    Product,
    Span,
    block,
    ceil_div,
    iota,
    load,
    load_float,
    program_index,
    store,
    sync_threads,
)
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.chunks import Chunk, ScanResults
from pallas_kernels.delta_rule.common.gates import read_gate
from pallas_kernels.delta_rule.common.settings import NORM_EPSILON, Settings
from pallas_kernels.delta_rule.triton.gradients import SMALL_BETA
from pallas_kernels.kda.levels import END, LOWEST_GATE, Channels, Level, RowFactors, anchor_masks
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_BLOCK = 32  # Channels.
TINY = 1e-30


def gradients(settings: Settings, rows: Rows, tokens: Tokens, results: ScanResults) -> Tokens:
    """The parameters' gradients are by row."""
    batch = len(tokens.v) // rows.length
    stretches = batch * ceil_div(rows.length, settings.chunk)
    matrix = Output((len(tokens.v), settings.value_heads, settings.chunk), settings.product.dtype)
    *_, found = launch(
        _kda_gradients,
        *(settings, rows, tokens._replace(v=None), anchor_masks(settings, tokens), results),
        (matrix, matrix),
        gradient_outputs(settings, tokens, stretches),
        programs=settings.value_heads * stretches,
    )
    return summed(settings, tokens, found._replace(v=results.d_values), batch)


def gradient_outputs(settings: Settings, tokens: Tokens, stretches: int) -> Tokens:
    """dq and dk are by value head, and the parameters' gradients by stretch and channel."""
    by_head = Output(tokens.g.shape, tokens.k.dtype if settings.group == 1 else jnp.float32)
    sums = None if tokens.a_log is None else Output((stretches, *tokens.g.shape[1:]), jnp.float32)
    dg, d_beta = map(Output.like, (tokens.g, tokens.beta))
    return Tokens(by_head, by_head, None, dg, d_beta, sums, sums)


def summed(settings: Settings, tokens: Tokens, found: Tokens, batch: int) -> Tokens:
    count, _, size = tokens.g.shape
    dq, dk = (
        x.reshape(count, settings.key_heads, -1, size).sum(2).astype(tokens.k.dtype)
        if settings.group > 1
        else x
        for x in found[:2]
    )
    d_a_log = None if tokens.a_log is None else row_sums(found.a_log, batch).sum(2)
    d_bias = None if tokens.dt_bias is None else row_sums(found.dt_bias, batch)
    return found._replace(q=dq, k=dk, a_log=d_a_log, dt_bias=d_bias)


def small_beta(dtype: Any) -> float:
    """Below it, dβ does not come from dV, which shrinks with β and underflows early in float16."""
    return SMALL_BETA if dtype == jnp.float16 else 2.0**-8


def _kda_gradients(
    settings: Settings,
    rows: Rows,
    tokens: Tokens,
    masks: Ref,
    results: ScanResults,
    matrices: tuple[Ref, Ref],
    out: Tokens,
) -> None:
    size, keys, width = settings.chunk, settings.keys, min(settings.key_tile, _BLOCK)
    stretches = ceil_div(rows.length, size)
    head, stretch, row = program_index(settings.value_heads, stretches)
    place, sum_refs = row * stretches + stretch, [] if out.a_log is None else out[5:]

    def add_to_sums(channels: Span, *terms: Array) -> None:
        for ref, x in zip(sum_refs, terms, strict=False):
            total = jnp.sum(x, axis=0)
            if rows.offsets is not None:  # A stretch may have any number of chunks.
                total += load(ref, place, head, channels)
                sync_threads()
            store(ref, place, head, channels, value=total)

    def visit(sequence: Sequence, position: Index) -> None:
        chunk = Chunk(settings, sequence, position)
        own, span = _ChunkGradients.start(tokens, results, matrices, chunk, head), chunk.tokens
        factors = own.factors

        def add_block(index: Array, dots: tuple[Array, ...]) -> tuple[Array, ...]:
            channels = block(index, width, settings.key_size)
            from_states = own.with_states(channels)
            at = Channels.read(tokens, masks, chunk, head, channels)
            at = at._replace(q=at.q * factors.query[:, None], k=at.k * factors.key[:, None])
            dq, dk, dg, d_beta = own.of_channels(at, from_states)
            terms = jnp.sum(at.q * dq, axis=1), jnp.sum(at.k * dk, axis=1), d_beta
            store(out.q, span, head, channels, value=dq * factors.query[:, None])
            store(out.k, span, head, channels, value=dk * factors.key[:, None])
            gate = read_gate(tokens, settings.lower_bound, span, head, channels)
            dg = jnp.where((gate.value < LOWEST_GATE) | ~span.exists()[:, None], 0.0, dg)
            if tokens.a_log is not None:
                dg, d_rate = gate.pull_back(dg)
                add_to_sums(channels, d_rate, dg)
            store(out.g, span, head, channels, value=dg)
            return tuple(x + y for x, y in zip(dots, terms, strict=True))

        blocks, zeros = ceil_div(settings.key_size, width), jnp.zeros(size, jnp.float32)
        *along, d_beta = lax.fori_loop(0, blocks, add_block, (zeros,) * 3)
        d_beta = jnp.where(
            factors.beta < small_beta(tokens.k.dtype), d_beta, own.direct / factors.beta
        )
        store(out.beta, span, head, value=d_beta)
        sync_threads()
        if settings.normalize:  # So far the norms were held constant.
            for x_ref, dx_ref, dot, squares in zip(tokens, out, along, factors[3:], strict=False):
                x = chunk.keys(x_ref, settings.key_head(head)).astype(jnp.float32)
                dx = load_float(dx_ref, span, head, keys)
                store(
                    dx_ref,
                    span,
                    head,
                    keys,
                    value=dx - x * (dot / (squares + NORM_EPSILON))[:, None],
                )

    def blank(*shape: int) -> Array:
        return rows.nan_if_refused(row, jnp.zeros(shape, jnp.float32))

    def clear(span: Span) -> None:
        for ref in (out.q, out.k, out.g):
            store(ref, span, head, keys, value=blank(size, keys.size))
        store(out.beta, span, head, value=blank(size))

    if rows.offsets is not None:
        for ref in sum_refs:
            store(ref, place, head, keys, value=blank(keys.size))
        sync_threads()
    rows.for_each_segment(row, stretch, size, size, visit)
    rows.for_each_padding(row, stretch, size, size, clear)


class _ChunkGradients(NamedTuple):
    """One value head of a chunk.

    M and N are divided by `peak`. Small cotangents would underflow beside the last level's factors.
    """

    results: ScanResults
    chunk: Chunk
    head: Index
    factors: RowFactors
    matrices: tuple[Ref, Ref]  # M and N: [tokens, Hv, chunk]
    peak: Array
    direct: Array  # row_sums(E ∘ dV)

    @classmethod
    def start(
        cls,
        tokens: Tokens,
        results: ScanResults,
        matrices: tuple[Ref, Ref],
        chunk: Chunk,
        head: Index,
    ) -> "_ChunkGradients":
        settings, shape = chunk.settings, (chunk.settings.chunk,) * 2
        dot = settings.product

        def add(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_out, errors, d_values = (
                load(ref, chunk.tokens, head, settings.values(index)) for ref in results[:3]
            )
            direct = jnp.sum(errors.astype(jnp.float32) * d_values.astype(jnp.float32), axis=1)
            return (
                sums[0] + dot(d_out, errors.T),
                sums[1] + dot(d_values, errors.T),
                sums[2] + direct,
            )

        zeros = jnp.zeros(shape, jnp.float32)
        start = zeros, zeros, jnp.zeros(settings.chunk, jnp.float32)
        m, n, direct = lax.fori_loop(0, settings.value_blocks, add, start)
        n = jnp.where(iota(shape, 0) > iota(shape, 1), -n, 0.0)
        peak = jnp.maximum(jnp.max(jnp.maximum(jnp.abs(m), jnp.abs(n))), TINY)
        for ref, x in zip(matrices, (m, n), strict=True):
            store(ref, chunk.tokens, head, chunk.whole, value=x * (1 / peak))
        sync_threads()
        return cls(
            results, chunk, head, RowFactors.read(tokens, chunk, head), matrices, peak, direct
        )

    def of_channels(
        self, at: Channels, from_states: tuple[Array, ...]
    ) -> tuple[Array, Array, Array, Array]:
        """dQ, dK, dg and these channels' share of dβ, from normalised and scaled q and k."""
        dot, beta = self.chunk.settings.product, self.factors.beta[:, None]
        q, k, place = at.q, at.k, (self.chunk.tokens, self.head, self.chunk.whole)

        def rounded(x: Array) -> Array:
            return x.astype(dot.dtype).astype(jnp.float32)

        def add_level(level: Level, sums: Any) -> Any:
            (pairs, later, earlier), (dq, dk, d_sums, d_beta) = level, sums
            m, n = (jnp.where(pairs, load(x, *place), 0) for x in self.matrices)
            queries, reads, writes = map(rounded, (q * later, k * later, k * beta * earlier))
            x, y, z = dot(m, writes), dot(n, writes), dot(m.T, queries) + dot(n.T, reads)
            d_sums += (queries * x + reads * y - writes * z) * self.peak
            x, y, z = x * later * self.peak, y * later * self.peak, z * earlier * self.peak
            return dq + x, dk + y + beta * z, d_sums, d_beta + jnp.sum(k * z, axis=1)

        x, y, z, carried = from_states
        from_start = at.decay.from_start()
        x, y, z = x * from_start, -y * from_start, z * at.decay.to_end()
        written = k * beta * z
        carried = carried * at.decay.whole() + jnp.sum(written, axis=0)
        start = x, y + beta * z, q * x + k * y - written, jnp.sum(k * z, axis=1)
        dq, dk, d_sums, d_beta = at.decay.fold(add_level, start)
        return dq, dk, self._from_the_end(d_sums, at.decay.mask(END)) + carried[None, :], d_beta

    def with_states(self, channels: Span) -> tuple[Array, ...]:
        """`dO Sᵀ`, `dV Sᵀ`, `E dS'ᵀ` and `row_sums(dS' ∘ S)`."""
        settings, results = self.chunk.settings, self.results

        def add(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            columns, found = settings.values(index), []
            for reverse, states in ((False, results.states), (True, results.d_states)):
                slot, kept = states.place(self.chunk, reverse=reverse)
                found.append(load(states.ref, slot, self.head, columns, channels, where=kept))
            state, d_state = found
            pairs = (results.d_out, state), (results.d_values, state), (results.errors, d_state)
            terms = [
                settings.product(load(ref, self.chunk.tokens, self.head, columns), x)
                for ref, x in pairs
            ]
            terms.append(jnp.sum(state.astype(jnp.float32) * d_state.astype(jnp.float32), axis=0))
            return tuple(x + y for x, y in zip(sums, terms, strict=True))

        zeros = jnp.zeros((settings.chunk, channels.size), jnp.float32)
        start = zeros, zeros, zeros, jnp.zeros(channels.size, jnp.float32)
        return lax.fori_loop(0, settings.value_blocks, add, start)

    def _from_the_end(self, x: Array, later: Array) -> Array:
        """A running sum, as a product that keeps far more than 16 bits."""
        dot = self.chunk.settings.product
        first, *others = (dot(later, y) for y in (dot.parts(x) if dot is Product.BF16 else [x]))
        return sum(others, first + x)
