"""The arrays that the Triton and the Mosaic kernels both write."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.row_tiles import row_sums
from pallas_kernels.common.sequences import Rows
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.numerics import SMALL_BETA
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.runtime.launch import Output, Ref


class Rounded(NamedTuple):
    """The operands that also have a remainder in an ill-conditioned chunk."""

    inverse: Ref  # T: [tokens, Hv, chunk]
    read: Ref  # Kr: [tokens, Hv, K]
    written: Ref  # Kw


class ChannelPrepared(NamedTuple):
    """The part of the rule that does not depend on the state. See `Chunk.entry` for the entries."""

    rounded: Rounded
    remainders: Rounded | None  # Written only for ill-conditioned chunks.
    ill_conditioned: Ref | None  # [entries, Hv]
    queries: Ref  # Qr
    scores: Ref | None  # P. If None, `inverse` holds it, and Tᵀ above its diagonal.
    decay: Ref  # exp(G_last): [entries, Hv, K]
    retention: Ref  # An upper bound on the log of a chunk's gain on the state: [entries, Hv]

    @classmethod
    def outputs(cls, settings: Settings, rows: Rows, count: int) -> "ChannelPrepared":
        heads, dtype = settings.value_heads, settings.matmul.dtype
        matrix, keys = (
            Output((count, heads, x), dtype) for x in (settings.chunk, settings.key_size)
        )
        entries = count // settings.chunk + count // rows.length * rows.count
        rounded, scalar = Rounded(matrix, keys, keys), Output((entries, heads), jnp.float32)
        low, flags = (rounded, scalar) if settings.matmul is Matmul.BF16 else (None, None)
        decay = Output((entries, heads, settings.key_size), jnp.float32)
        return cls(rounded, low, flags, keys, matrix, decay, scalar)


def gradient_outputs(settings: Settings, tokens: Tokens, partitions: int) -> Tokens:
    """dq and dk are by value head, and the parameters' gradients by partition and channel."""
    by_head = Output(tokens.g.shape, tokens.k.dtype if settings.group == 1 else jnp.float32)
    sums = None if tokens.a_log is None else Output((partitions, *tokens.g.shape[1:]), jnp.float32)
    dg, d_beta = map(Output.like, (tokens.g, tokens.beta))
    return Tokens(by_head, by_head, None, dg, d_beta, sums, sums)


def summed(settings: Settings, tokens: Tokens, found: Tokens, batch: int) -> Tokens:
    """Adds up `gradient_outputs`: over a key head's value heads, and over a row's partitions."""
    count, _, size = tokens.g.shape
    dq, dk = (
        x.reshape(count, settings.key_heads, -1, size).sum(2).astype(tokens.k.dtype)
        if settings.group > 1
        else x
        for x in (found.q, found.k)
    )
    d_a_log = None if tokens.a_log is None else row_sums(found.a_log, batch).sum(2)
    d_bias = None if tokens.dt_bias is None else row_sums(found.dt_bias, batch)
    return found._replace(q=dq, k=dk, a_log=d_a_log, dt_bias=d_bias)


def small_beta(dtype: DTypeLike) -> float:
    """Below it, dβ does not come from dV, which shrinks with β and underflows early in float16."""
    return SMALL_BETA if dtype == jnp.float16 else 2.0**-8
