"""The last kernel of the backward pass: dq, dk, dg and dβ, for all chunks at once.

With `M = lower(dO Eᵀ)`, `N = −strict_lower(dV Eᵀ)`, and D the decay between two tokens:

    X = exp(G) ∘ dO Sᵀ + Σ_j M[i,j] β[j] K[j] ∘ D           dQ = X            what the queries read
    Y = −exp(G) ∘ dV Sᵀ + Σ_j N[i,j] β[j] K[j] ∘ D          dK = Y + β ∘ Z    what the keys read
    Z = exp(G_last − G) ∘ E dS'ᵀ + Σ_i (M[i,j] Q[i] + N[i,j] K[i]) ∘ D        what they write

    dG = Q ∘ X + K ∘ Y − β ∘ K ∘ Z                          dβ = row_sums(K ∘ Z)

and dG's last row also gets `row_sums(dS' ∘ S')`. dg is dG summed from the end, in which each pair
of tokens cancels outside itself. So dG takes its factors as they were rounded for the matmuls.
Where β is not small, dβ comes from `β ∘ dβ = row_sums(E ∘ dV)`, which cancels less.

A program takes one chunk of one value head, and a block of its channels at a time. It is short
of registers, so M and N wait in memory, and the gates are read again for their derivatives.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import (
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
from pallas_kernels.delta_rule.channel_gate.buffers import gradient_outputs, small_beta, summed
from pallas_kernels.delta_rule.channel_gate.levels import LOWEST_GATE, TINY
from pallas_kernels.delta_rule.channel_gate.triton.levels import (
    END,
    Channels,
    Level,
    RowFactors,
    anchor_masks,
)
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.numerics import NORM_EPSILON
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.job import ScanResults
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.delta_rule.scan.triton.steps import Operands
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_BLOCK = 32  # Channels.
_Sums = tuple[Array, Array, Array, Array]  # dQ, dK, dg and dβ.


def gradients(problem: Problem, _: Operands, results: ScanResults) -> Tokens:
    settings, rows, tokens = problem.settings, problem.rows, problem.tokens
    batch, inputs, masks = problem.batch, tokens._replace(v=None), anchor_masks(settings, tokens)
    partitions = batch * ceil_div(rows.length, settings.chunk)
    matrix = Output((len(tokens.v), settings.value_heads, settings.chunk), settings.matmul.dtype)
    out, programs = (
        gradient_outputs(settings, tokens, partitions),
        settings.value_heads * partitions,
    )
    out = launch(
        _kda_gradients,
        settings,
        rows,
        inputs,
        masks,
        results,
        [matrix] * 2,
        out,
        programs=programs,
        same_bits=settings.invariant,
    )[-1]
    return summed(settings, tokens, out._replace(v=results.d_values), batch)


def _kda_gradients(
    settings: Settings,
    rows: Rows,
    tokens: Tokens,
    masks: Ref,
    results: ScanResults,
    matrices: list[Ref],
    out: Tokens,
) -> None:
    size, keys, width = settings.chunk, settings.keys, min(settings.key_tile, _BLOCK)
    partitions = ceil_div(rows.length, size)
    head, partition, row = program_index(settings.value_heads, partitions)
    place = row * partitions + partition
    sum_refs = [] if out.a_log is None else [out.a_log, out.dt_bias]

    def add_to_sums(channels: Span, *terms: Array) -> None:
        for ref, x in zip(sum_refs, terms, strict=False):
            total = jnp.sum(x, axis=0)
            if rows.offsets is not None:  # A partition may have any number of chunks.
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
            gate = tokens.gates.read(settings.lower_bound, span, head, channels)
            dg = jnp.where((gate.value < LOWEST_GATE) | ~span.exists()[:, None], 0.0, dg)
            if tokens.a_log is not None:
                dg, d_rate = gate.pull_back(dg)
                add_to_sums(channels, d_rate, dg)
            store(out.g, span, head, channels, value=dg)
            return tuple(x + y for x, y in zip(dots, terms, strict=True))

        blocks, zeros = ceil_div(settings.key_size, width), jnp.zeros(size, jnp.float32)
        along_q, along_k, d_beta = lax.fori_loop(0, blocks, add_block, (zeros,) * 3)
        d_beta = jnp.where(
            factors.beta < small_beta(tokens.k.dtype), d_beta, own.direct / factors.beta
        )
        store(out.beta, span, head, value=d_beta)
        sync_threads()
        if settings.normalize:  # So far the norms were held constant.
            for x_ref, dx_ref, dot, squares in (
                (tokens.q, out.q, along_q, factors.query_squares),
                (tokens.k, out.k, along_k, factors.key_squares),
            ):
                x = chunk.keys(x_ref, settings.key_head(head)).astype(jnp.float32)
                dx = load_float(dx_ref, span, head, keys)
                dx -= x * (dot / (squares + NORM_EPSILON))[:, None]
                store(dx_ref, span, head, keys, value=dx)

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
    rows.for_each_segment(row, partition, size, size, visit)
    rows.for_each_padding(row, partition, size, size, clear)


class _ChunkGradients(NamedTuple):
    """One value head of a chunk.

    M and N are divided by `peak`. Small cotangents would underflow beside the last level's factors.
    """

    results: ScanResults
    chunk: Chunk
    head: Index
    factors: RowFactors
    matrices: list[Ref]  # M and N: [tokens, Hv, chunk]
    peak: Array
    direct: Array  # row_sums(E ∘ dV)

    @classmethod
    def start(
        cls, tokens: Tokens, results: ScanResults, matrices: list[Ref], chunk: Chunk, head: Index
    ) -> "_ChunkGradients":
        settings, shape = chunk.settings, (chunk.settings.chunk,) * 2
        dot = settings.matmul

        def add(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_out, errors, d_values = (
                load(ref, chunk.tokens, head, settings.values(index))
                for ref in (results.d_out, results.errors, results.d_values)
            )
            direct = jnp.sum(errors.astype(jnp.float32) * d_values.astype(jnp.float32), axis=1)
            m, n, total = sums
            return m + dot(d_out, errors.T), n + dot(d_values, errors.T), total + direct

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

    def of_channels(self, at: Channels, from_states: tuple[Array, ...]) -> _Sums:
        """dQ, dK, dg and these channels' share of dβ, from normalised and scaled q and k."""
        dot, beta = self.chunk.settings.matmul, self.factors.beta[:, None]
        q, k, place = at.q, at.k, (self.chunk.tokens, self.head, self.chunk.whole)

        def rounded(x: Array) -> Array:
            return x.astype(dot.dtype).astype(jnp.float32)

        def add_level(level: Level, sums: _Sums) -> _Sums:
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
                entry, kept = states.place(self.chunk, reverse=reverse)
                found.append(load(states.ref, entry, self.head, columns, channels, where=kept))
            state, d_state = found
            pairs = (results.d_out, state), (results.d_values, state), (results.errors, d_state)
            terms = [
                settings.matmul(load(ref, self.chunk.tokens, self.head, columns), x)
                for ref, x in pairs
            ]
            terms.append(jnp.sum(state.astype(jnp.float32) * d_state.astype(jnp.float32), axis=0))
            return tuple(x + y for x, y in zip(sums, terms, strict=True))

        zeros = jnp.zeros((settings.chunk, channels.size), jnp.float32)
        start = zeros, zeros, zeros, jnp.zeros(channels.size, jnp.float32)
        return lax.fori_loop(0, settings.value_blocks, add, start)

    def _from_the_end(self, x: Array, later: Array) -> Array:
        """A running sum, as a matmul that keeps far more than 16 bits."""
        dot = self.chunk.settings.matmul
        first, *others = (
            dot(later, y) for y in (dot.with_remainder(x) if dot is Matmul.BF16 else [x])
        )
        return sum(others, first + x)
