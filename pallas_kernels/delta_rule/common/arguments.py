"""The arrays that every implementation of the delta rule takes, in their order."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels.common.sequences import flatten
from pallas_kernels.common.slots import SlotIndices
from pallas_kernels.common.stored import Stored
from pallas_kernels.runtime.launch import Output

COUNT = 9
"""The arrays before a pool's indices, or before a backward pass's cotangents."""


class Tokens(NamedTuple):
    """What the tokens bring. With `a_log`, g is raw: see `gates.py`."""

    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any
    a_log: Any = None
    dt_bias: Any = None

    @property
    def has_channel_gates(self) -> bool:
        return len(self.g.shape) == len(self.v.shape)

    def flat(self) -> "Tokens":
        """With the rows end to end."""
        return Tokens._make((*flatten(*self[:5]), *self[5:]))


class Arguments(NamedTuple):
    """Tokens are `[B, T, ...]`, offsets `[B, N + 1]`, and states `[B, N, Hv, K, V]` or a pool."""

    tokens: Tokens
    state: Any
    offsets: Any
    indices: SlotIndices | None

    @classmethod
    def of(cls, *arrays: Any) -> "Arguments":
        *tokens, state, offsets = arrays[:COUNT]
        indices = SlotIndices(*arrays[COUNT:]) if len(arrays) > COUNT else None
        return cls(Tokens(*tokens), state, offsets, indices)

    def final(self, values_first: bool) -> Output:
        """The states that a call returns."""
        if self.indices is not None:
            return Output.like(self.state)
        batch, _, heads, value_size = self.tokens.v.shape
        count = 1 if self.offsets is None else self.offsets.shape[1] - 1
        sizes = self.tokens.k.shape[3], value_size
        return Output((batch, count, heads, *(sizes[::-1] if values_first else sizes)), jnp.float32)

    def stored(self, final_state: bool) -> Stored:
        if self.indices is not None:
            return Stored.of_pool(self.state)
        return Stored.of(self.state, self.final(False) if final_state else None)
