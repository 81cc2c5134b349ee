"""The last kernel of the backward pass: dq, dk, dg and dβ, for all chunks at once.

    M = dO Eᵀ ∘ G          N = −strict_lower(dV Eᵀ ∘ G)          W = M ∘ QKᵀ + N ∘ KKᵀ

    dQ = (M ∘ βᵀ) K + exp(c) ∘ dO Sᵀ
    dK = (M ∘ βᵀ)ᵀ Q + (N ∘ βᵀ + (N ∘ βᵀ)ᵀ) K − exp(c) ∘ dV Sᵀ + exp(c_last − c) ∘ β ∘ E dS'ᵀ
    dβ = column_sums(W) + exp(c_last − c) ∘ row_sums(K ∘ E dS'ᵀ)
    dc = row_sums(W ∘ βᵀ) − β ∘ dβ + exp(c) ∘ row_sums(Q ∘ dO Sᵀ − K ∘ dV Sᵀ)

and dc's last element also gets `⟨dS', S'⟩`. dg is dc summed from the end, in which most of W
cancels: so both of its sums come from the same float32 numbers. The terms of dβ cancel too when
keys repeat, so where β is not small the gradient is taken from `β ∘ dβ = row_sums(E ∘ dV)`.

A program takes one chunk of one key head and sums over that head's value heads. It passes over them
three times, for W, dQ and dK, since the accumulators of all three do not fit the registers.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import (
    Span,
    ceil_div,
    div,
    iota,
    load,
    program_index,
    store,
    tile_size,
)
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.numerics import MIN_LOG_DECAY, NORM_EPSILON, SMALL_BETA
from pallas_kernels.delta_rule.head_gate.triton.prepared import Factor, decay_matrix
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.job import ScanResults
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.delta_rule.scan.triton.steps import Operands
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_Carry = TypeVar("_Carry")


class Sources(NamedTuple):
    """A launch argument: what the kernel reads."""

    tokens: Tokens
    factors: Ref
    results: ScanResults


def gradients(problem: Problem, operands: Operands, results: ScanResults) -> Tokens:
    settings, rows, tokens = problem.settings, problem.rows, problem.tokens
    *_, out = launch(
        _delta_rule_gradients,
        settings,
        rows,
        Sources(tokens._replace(v=None, beta=None), operands.prepared.factors, results),
        jax.tree.map(Output.like, tokens._replace(v=None)),
        programs=settings.key_heads * ceil_div(rows.length, settings.chunk) * problem.batch,
        warps=settings.gradient_warps,
        stages=settings.gradient_stages,
        same_bits=settings.invariant,
    )
    return out._replace(v=results.d_values)


def _delta_rule_gradients(settings: Settings, rows: Rows, sources: Sources, out: Tokens) -> None:
    size, dot = settings.chunk, settings.matmul
    key_head, partition, row = program_index(settings.key_heads, ceil_div(rows.length, size))
    heads = Span(key_head * settings.group, tile_size(settings.group), settings.group)

    def visit(sequence: Sequence, position: Index) -> None:
        group = _Group(sources, Chunk(settings, sequence, position), key_head, heads)
        tokens = group.chunk.tokens
        q, k = (group.chunk.keys(x, key_head) for x in (sources.tokens.q, sources.tokens.k))
        d_scores, d_gram, sums = _within_chunk(group, q, k)
        dq, sums = _query_gradient(group, q, dot(d_scores, k.astype(dot.dtype)), sums)
        store(out.q, tokens, key_head, settings.keys, value=dq)
        dk = dot(d_scores.T, q.astype(dot.dtype)) + dot(d_gram, k.astype(dot.dtype))
        dk, sums = _key_gradient(group, k, dk, sums)
        store(out.k, tokens, key_head, settings.keys, value=dk)

        # A matmul, since Triton fails to compile a running sum in the tensor cores' layout.
        later = iota((size, size), 0) <= iota((size, size), 1)
        dg = Matmul.TF32X3(later.astype(jnp.float32), sums.dc)
        # A clamped gate's gradient is only rounding error, which a huge g would magnify.
        dg = jnp.where(load(sources.tokens.g, tokens, heads) < MIN_LOG_DECAY, 0.0, dg)
        store(out.g, tokens, heads, value=dg)
        store(out.beta, tokens, heads, value=sums.d_beta)

    def clear(tokens: Span) -> None:
        for ref in (out.q, out.k):
            blank = rows.nan_if_refused(row, jnp.zeros((size, settings.key_tile)))
            store(ref, tokens, key_head, settings.keys, value=blank)
        for ref in (out.g, out.beta):
            store(ref, tokens, heads, value=rows.nan_if_refused(row, jnp.zeros((size, heads.size))))

    rows.for_each_segment(row, partition, size, size, visit)
    rows.for_each_padding(row, partition, size, size, clear)


class _Sums(NamedTuple):
    """dc and dβ so far: `[tokens, value heads of the group]`."""

    dc: Array
    d_beta: Array

    def add(self, member: Index, dc: Array, d_beta: Array | None = None) -> "_Sums":
        def added(table: Array, column: Array) -> Array:
            return table + jnp.where(iota(table.shape, 1) == member, column[:, None], 0.0)

        return _Sums(
            added(self.dc, dc), self.d_beta if d_beta is None else added(self.d_beta, d_beta)
        )


class _Block(NamedTuple):
    """A chunk, for one block of columns of one value head."""

    sources: Sources
    chunk: Chunk
    member: Index  # The head's number in its group.
    head: Index
    columns: Span

    def tile(self, ref: Ref) -> Array:
        return load(ref, self.chunk.tokens, self.head, self.columns)

    def factor(self, factor: Factor) -> Array:
        return factor.load(self.sources.factors, self.chunk, self.head)

    def state(self, *, gradient: bool) -> Array:
        states = self.sources.results.d_states if gradient else self.sources.results.states
        entry, kept = states.place(self.chunk, reverse=gradient)
        return load(
            states.ref, entry, self.head, self.columns, self.chunk.settings.keys, where=kept
        )


class _Group(NamedTuple):
    """A chunk, for one key head and its value heads."""

    sources: Sources
    chunk: Chunk
    key_head: Index
    heads: Span

    def fold(self, step: Callable[[_Block, _Carry], _Carry], carry: _Carry) -> _Carry:
        settings = self.chunk.settings
        blocks = settings.value_blocks

        def body(i: Array, carry: _Carry) -> _Carry:
            member = div(i, blocks)
            columns = settings.values(i - member * blocks)
            head = self.heads.start + member
            return step(_Block(self.sources, self.chunk, member, head, columns), carry)

        return lax.fori_loop(0, settings.group * blocks, body, carry)

    def factor(self, factor: Factor) -> Array:
        """A factor that the value heads share."""
        return factor.load(self.sources.factors, self.chunk, self.heads.start)


def _within_chunk(group: _Group, q: Array, k: Array) -> tuple[Array, Array, _Sums]:
    """The gradients of the raw QKᵀ and KKᵀ, the second made symmetric, and W's sums."""
    results, dot = group.sources.results, group.chunk.settings.matmul
    shape = (q.shape[0], q.shape[0])
    query_scale, key_scale = group.factor(Factor.QUERY_SCALE), group.factor(Factor.KEY_SCALE)
    qk, kk = dot(q, k.T), dot(k, k.T)

    def step(at: _Block, carry: tuple[Array, Array, _Sums]) -> tuple[Array, Array, _Sums]:
        d_scores, d_gram, sums = carry
        errors, d_values = at.tile(results.errors), at.tile(results.d_values)
        beta = at.factor(Factor.BETA)
        weights = decay_matrix(at.factor(Factor.LOG_DECAY)) * key_scale[None, :]
        m = dot(at.tile(results.d_out), errors.T) * weights * query_scale[:, None]
        n = dot(d_values, errors.T) * weights * -key_scale[:, None]
        n = jnp.where(iota(shape, 0) > iota(shape, 1), n, 0.0)
        w = m * qk + n * kk
        d_beta = jnp.sum(w, axis=0)
        dc = jnp.sum(w * beta[None, :], axis=1) - beta * d_beta
        d_beta = jnp.where(beta < SMALL_BETA, d_beta, _row_dots(errors, d_values) / beta)
        sums = sums.add(at.member, dc, d_beta)
        return d_scores + m * beta[None, :], d_gram + n * beta[None, :], sums

    zeros = jnp.zeros(shape, jnp.float32)
    table = jnp.zeros((shape[0], group.heads.size), jnp.float32)
    d_scores, d_gram, sums = group.fold(step, (zeros, zeros, _Sums(table, table)))
    d_gram = d_gram.astype(dot.dtype)
    return d_scores.astype(dot.dtype), d_gram + d_gram.T, sums


def _query_gradient(group: _Group, q: Array, dq: Array, sums: _Sums) -> tuple[Array, _Sums]:
    """Adds what the queries read from the state."""
    settings = group.chunk.settings

    def step(at: _Block, carry: tuple[Array, _Sums]) -> tuple[Array, _Sums]:
        dq, sums = carry
        read = settings.matmul(at.tile(group.sources.results.d_out), at.state(gradient=False))
        factor = at.factor(Factor.QUERY_READ)
        return dq + read * factor[:, None], sums.add(at.member, factor * _row_dots(read, q))

    dq, sums = group.fold(step, (dq, sums))
    return _through_norm(settings, q, dq), sums


def _key_gradient(group: _Group, k: Array, dk: Array, sums: _Sums) -> tuple[Array, _Sums]:
    """Adds what the keys read from the state and write to it."""
    results, factors, settings = group.sources.results, group.sources.factors, group.chunk.settings
    last = iota((settings.chunk,), 0) == settings.chunk - 1

    def step(at: _Block, carry: tuple[Array, _Sums]) -> tuple[Array, _Sums]:
        dk, sums = carry
        state, d_state = at.state(gradient=False), at.state(gradient=True)
        read = settings.matmul(at.tile(results.d_values), state)
        factor = at.factor(Factor.KEY_READ)
        dc = -factor * _row_dots(read, k)
        dk -= read * factor[:, None]

        written = settings.matmul(at.tile(results.errors), d_state)
        dk += written * at.factor(Factor.KEY_WRITE)[:, None]
        c, beta = at.factor(Factor.LOG_DECAY), at.factor(Factor.BETA)
        c_last = factors[at.chunk.entry, at.head, int(Factor.LOG_DECAY), settings.chunk - 1]
        d_beta = jnp.exp(c_last - c) * at.factor(Factor.KEY_SCALE) * _row_dots(written, k)
        carried = jnp.exp(c_last) * jnp.sum(state.astype(jnp.float32) * d_state.astype(jnp.float32))
        dc += jnp.where(last, carried + jnp.sum(beta * d_beta), 0.0) - beta * d_beta
        return dk, sums.add(at.member, dc, jnp.where(beta < SMALL_BETA, d_beta, 0.0))

    dk, sums = group.fold(step, (dk, sums))
    return _through_norm(settings, k, dk), sums


def _row_dots(a: Array, b: Array) -> Array:
    return jnp.sum(a.astype(jnp.float32) * b.astype(jnp.float32), axis=1)


def _through_norm(settings: Settings, x: Array, dx: Array) -> Array:
    """Adds the L2 norm's own term to a gradient that treated the norm as a constant."""
    if not settings.normalize:
        return dx
    along = _row_dots(x, dx) / (_row_dots(x, x) + NORM_EPSILON)
    return dx - x.astype(jnp.float32) * along[:, None]
