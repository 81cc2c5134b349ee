"""The first kernel: everything that does not depend on the state, for all chunks at once.

    T = (I + strict_lower(KKᵀ ∘ G ∘ βᵀ))⁻¹        P = QKᵀ ∘ G ∘ βᵀ

A program takes one chunk of one value head, which leaves registers for several programs on
an SM: the inverse is a chain of small matmuls that wait for each other.
"""

import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import ceil_div, iota, load_float, program_index, store
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.numerics import (
    ILL_CONDITIONED,
    MIN_LOG_DECAY,
    NORM_EPSILON,
    nan_if_growing,
)
from pallas_kernels.delta_rule.head_gate.triton.prepared import Factor, Prepared, decay_matrix
from pallas_kernels.delta_rule.head_gate.triton.steps import HeadStep
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.delta_rule.scan.triton.inverse import invert, invert_precisely
from pallas_kernels.delta_rule.scan.triton.steps import Operands
from pallas_kernels.runtime.launch import Index, launch
from pallas_kernels.runtime.residuals import residual


def prepare(problem: Problem) -> Operands:
    settings, rows, tokens = problem.settings, problem.rows, problem.tokens
    batch, inputs = problem.batch, tokens._replace(v=None)
    out = Prepared.outputs(settings, len(tokens.v), batch * rows.count)
    programs = settings.value_heads * ceil_div(rows.length, settings.chunk) * batch
    *_, out = launch(
        _delta_rule_prepare,
        settings,
        rows,
        inputs,
        out,
        programs=programs,
        same_bits=settings.invariant,
    )
    if rows.skips is None:  # A backward pass skips no sequence.
        out = residual("prepared", out)
    return Operands(HeadStep, tokens.q, tokens.k, tokens.v, out)


def _delta_rule_prepare(settings: Settings, rows: Rows, tokens: Tokens, out: Prepared) -> None:
    size, dot = settings.chunk, settings.matmul
    head, partition, row = program_index(settings.value_heads, ceil_div(rows.length, size))
    key_head = settings.key_head(head)

    def visit(sequence: Sequence, position: Index) -> None:
        chunk = Chunk(settings, sequence, position)
        q, k = chunk.keys(tokens.q, key_head), chunk.keys(tokens.k, key_head)
        beta = load_float(tokens.beta, chunk.tokens, head)
        g = load_float(tokens.g, chunk.tokens, head)
        # Unlike `maximum`, a selection keeps a NaN.
        g = nan_if_growing(g, jnp.where(g < MIN_LOG_DECAY, MIN_LOG_DECAY, g))
        # A sum in another order would round differently, and the last token's decay must be 1.
        c, token, last = jnp.cumsum(g), iota((size,), 0), chunk.length - 1
        c_last = jnp.sum(jnp.where(token == last, c, 0.0))
        c = jnp.where(token < last, c, c_last)

        i, j = iota((size, size), 0), iota((size, size), 1)
        kk = dot(k, k.T)
        key_squares = jnp.sum(jnp.where(i == j, kk, 0.0), axis=1)
        query_scale = jnp.full((size,), settings.scale, jnp.float32)
        key_scale = jnp.ones((size,), jnp.float32)
        if settings.normalize:
            query_squares = jnp.sum(jnp.square(q.astype(jnp.float32)), axis=1)
            query_scale *= lax.rsqrt(query_squares + NORM_EPSILON)
            key_scale = lax.rsqrt(key_squares + NORM_EPSILON)

        factors = {
            Factor.LOG_DECAY: c,
            Factor.BETA: beta,
            Factor.QUERY_SCALE: query_scale,
            Factor.KEY_SCALE: key_scale,
            Factor.QUERY_READ: jnp.exp(c) * query_scale,
            Factor.KEY_READ: jnp.exp(c) * key_scale,
            Factor.KEY_WRITE: jnp.exp(c_last - c) * beta * key_scale,
        }
        for factor, value in factors.items():
            store(out.factors, chunk.entry, head, int(factor), chunk.whole, value=value)
        # A token stretches the state by at most |1 − β‖k‖²|.
        growth = jnp.maximum(jnp.abs(1 - beta * key_squares * key_scale * key_scale), 1.0)
        out.retention[chunk.entry, head] = c_last + jnp.sum(jnp.log(growth))
        out.decay[chunk.entry, head] = jnp.exp(c_last)

        weights = decay_matrix(c) * (beta * key_scale)[None, :]
        scores = dot(q, k.T) * weights * query_scale[:, None]
        store(out.scores, chunk.tokens, head, chunk.whole, value=scores)
        # bfloat16 has too few bits for the inverse. Its entries are near 1, so float16 holds them.
        a = jnp.where(i > j, kk * weights * key_scale[:, None], 0.0)
        if out.ill_conditioned is not None:
            ill_conditioned = jnp.max(jnp.sum(jnp.abs(a), axis=1)) > ILL_CONDITIONED * size / 64
            out.ill_conditioned[chunk.entry, head] = ill_conditioned.astype(jnp.float32)
        if out.remainder is None:
            inverse = invert(a, Matmul.F16 if dot is Matmul.BF16 else dot)
        else:
            inverse, remainder = dot.with_remainder(invert_precisely(a))
            store(out.remainder, chunk.tokens, head, chunk.whole, value=remainder)
        store(out.inverse, chunk.tokens, head, chunk.whole, value=inverse)

    rows.for_each_segment(row, partition, size, size, visit)
