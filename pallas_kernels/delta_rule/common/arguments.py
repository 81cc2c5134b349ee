"""What every implementation of the delta rule takes: arrays by name, and static options."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.sequences import Rows, flat_rows
from pallas_kernels.common.slots import SlotIndices
from pallas_kernels.common.state_buffers import StateBuffers
from pallas_kernels.delta_rule.common.gates import Gates
from pallas_kernels.delta_rule.common.states import StateOrder, resumable_size
from pallas_kernels.delta_rule.common.variants import Variant, variant_of
from pallas_kernels.runtime.card import H100, Card
from pallas_kernels.runtime.launch import Output, Ref

FEW_TOKENS = 8
"""A sequence of up to so many tokens is faster in the recurrent kernel than in a scan."""


class Tokens(NamedTuple):
    """The inputs or their gradients. A launch leaves out those that its kernel does not touch."""

    q: Ref
    k: Ref
    v: Ref
    g: Ref  # Raw if there is an `a_log`: see `gates.py`.
    beta: Ref
    a_log: Ref = None
    dt_bias: Ref = None

    @property
    def gates(self) -> Gates:
        return Gates(self.g, self.a_log, self.dt_bias)

    @property
    def variant(self) -> Variant:
        return variant_of(self.g, self.beta)

    def map_tokens(self, function: Callable[[Array], Array]) -> "Tokens":
        """Applies a function to the arrays that have a token axis."""
        q, k, v, g, beta = map(function, (self.q, self.k, self.v, self.g, self.beta))
        return self._replace(q=q, k=k, v=v, g=g, beta=beta)

    def flat(self) -> "Tokens":
        """With the rows end to end."""
        return self.map_tokens(lambda x: x.reshape(-1, *x.shape[2:]))


@dataclass(frozen=True)
class Options:
    scale: float
    normalize: bool
    chunk: int = 64  # The most tokens in a chunk.
    lower_bound: float | None = None
    values_first: bool = False  # Whether a state is `[V, K]`.
    resumable: bool = False  # Whether it also holds its last chunk's tokens; see `resume.py`.
    invariant: bool = False  # Whether a token's bits must not depend on the batch or on later ones.
    final_state: bool = False
    reverse: bool = False  # For a summary: whether it is that of the state's gradient.
    spare: tuple[bool] = (False,)  # Whether the initial state may be overwritten.
    card: Card = H100


class Arguments(NamedTuple):
    """Tokens are `[B, T, ...]`, offsets `[B, N + 1]`, and states `[B, N, Hv, K, V]` or a pool."""

    tokens: Tokens
    state: Ref = None
    offsets: Ref = None
    indices: SlotIndices | None = None
    parents: Ref = None  # [B, N]

    def rows(self) -> Rows:
        return flat_rows(self.tokens.v.shape[1], self.offsets, self.parents)

    def order(self, options: Options) -> StateOrder:
        keys, values = self.tokens.k.shape[3], self.tokens.v.shape[3]
        size = resumable_size(keys, values, math.prod(self.tokens.g.shape[3:]))
        return StateOrder(keys, values, options.values_first, size if options.resumable else None)

    def final(self, options: Options) -> Output:
        """The states that a call returns."""
        if self.indices is not None:
            return Output.like(self.state)
        batch, _, heads, _ = self.tokens.v.shape
        count = 1 if self.offsets is None else self.offsets.shape[1] - 1
        return Output((batch, count, heads, *self.order(options).shape), jnp.float32)

    def buffers(self, options: Options) -> StateBuffers:
        if self.indices is not None:
            return StateBuffers.of_pool(self.state)
        return StateBuffers.of(self.state, self.final(options) if options.final_state else None)

    def may_hold_decode_steps(self, options: Options) -> bool:
        """Whether a chunked call looks like a server's; see `routing.py`."""
        if self.indices is not None:
            return True
        has_states = self.state is not None or options.final_state
        if self.offsets is None or self.parents is not None or options.invariant or not has_states:
            return False
        return self.tokens.v.shape[1] < 64 * (self.offsets.shape[1] - 1)
