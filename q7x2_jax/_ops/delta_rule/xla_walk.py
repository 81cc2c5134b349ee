"""Loops over the chunks of the gated delta rule in plain JAX.

A loop takes one chunk at a time and does all of its work there, so that on a CPU the intermediates
stay in the cache.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.delta_rule.common.arguments import Arguments, Options, Tokens
from q7x2_jax._core.checks import sequences_in_row
from q7x2_jax._ops.common.sequences import Chunks, TokenWindow
from q7x2_jax._ops.common.tree import Ancestry
from q7x2_jax._ops.delta_rule.xla_steps import chunk_step, token_step

_CHANNEL_CHUNK = 32  # A decay for each channel takes an array of chunk × chunk × K.

Visit = Callable[[Array, Array, Any], tuple[Array, Any]]


class Walk:
    """Loops over a call's chunks. Rows run in parallel, or end to end if they are packed."""

    def __init__(self, inputs: Tokens, call: Arguments, options: Options) -> None:
        k, v, offsets = inputs.k, inputs.v, call.offsets
        chunk = options.chunk if inputs.g.shape[3] == 1 else min(options.chunk, _CHANNEL_CHUNK)
        batch, length = v.shape[:2]
        count = sequences_in_row(offsets)
        self.rows = batch if offsets is None else 1
        self.state_shape = (batch, count, v.shape[2], k.shape[3], v.shape[3])
        self.inputs = inputs.map_tokens(self.lay_out)
        self.is_empty = count == 0 or any(x.size == 0 for x in jax.tree.leaves(inputs))
        if not self.is_empty:
            self.chunks = Chunks.of(offsets, length, min(chunk, length))
        precision = lax.Precision.HIGHEST if v.dtype == jnp.float32 else lax.Precision.HIGH
        self.token_step = partial(token_step, options=options)
        self.step = self.token_step
        if chunk > 1:
            self.step = partial(chunk_step, options=options, precision=precision)
        is_served = call.may_hold_decode_steps(options)
        self.has_decode_steps = is_served and chunk > 1 and offsets is not None
        self.tree = None if call.parents is None else Ancestry.of(offsets, call.parents)

    def lay_out(self, x: Array) -> Array:
        """Reshapes tokens or states so that the first axis counts the rows that run in parallel."""
        return x if self.rows == x.shape[0] else x.reshape(1, x.shape[0] * x.shape[1], *x.shape[2:])

    def read(self, window: TokenWindow) -> Tokens:
        return self.inputs.map_tokens(window.read)

    def advance(self, index: Array, state: Array, out: Array) -> tuple[Array, Array]:
        """Takes a chunk's step, and writes its output."""
        window = self.chunks.window(index)

        def one_token(state: Array, tokens: Tokens) -> tuple[Array, Array]:
            state, values = self.token_step(
                state, tokens.map_tokens(lambda x: x.sum(1, keepdims=True))
            )
            return state, jnp.repeat(values, self.chunks.size, axis=1)

        step = self.step
        if self.has_decode_steps:  # On a GPU the branch would make the host wait.
            on_cpu = partial(lax.cond, window.inside.sum() == 1, one_token, self.step)
            step = partial(lax.platform_dependent, cpu=on_cpu, default=self.step)
        state, values = step(state, self.read(window))
        return state, window.write(out, values)

    def state(self, states: Array | None, number: Array | int) -> Array:
        if states is None:
            return jnp.zeros((self.rows, *self.state_shape[2:]), jnp.float32)
        return self.lay_out(states)[:, number].astype(jnp.float32)

    def scan(
        self,
        visit: Visit,
        given: Array | None,
        results: Any,
        *,
        keep_last: bool,
        reverse: bool = False,
    ) -> tuple[Any, Array | None]:
        """Runs `visit(index, state, results)` over the chunks, from each sequence's given state.

        Returns the results and, if asked, the state after each sequence's last step.
        """
        if self.tree is not None:
            results, states = self._scan_tree(self.tree, visit, given, results, reverse)
            return results, states if keep_last else None
        lasts = None
        if keep_last:  # An empty sequence keeps what it was given.
            lasts = jnp.zeros(self.state_shape, jnp.float32) if given is None else given
            lasts = self.lay_out(lasts.astype(jnp.float32))

        def body(done: Array, carry: Any) -> Any:
            state, results, lasts = carry
            index = self.chunks.steps - 1 - done if reverse else done
            number = self.chunks.numbers[index]
            if self.chunks.is_packed:
                restarts = self.chunks.is_edge(index, last=reverse)
                state = jnp.where(restarts, self.state(given, number), state)
            state, results = visit(index, state, results)
            return state, results, None if lasts is None else lasts.at[:, number].set(state)

        if not self.is_empty:
            carry = self.state(given, 0), results, lasts if self.chunks.is_packed else None
            state, results, written = lax.fori_loop(0, self.chunks.steps, body, carry)
            lasts = state if keep_last and written is None else written
        return results, None if lasts is None else lasts.reshape(self.state_shape)

    def _scan_tree(
        self, tree: Ancestry, visit: Visit, given: Array | None, results: Any, reverse: bool
    ) -> tuple[Any, Array]:
        """A sequence starts from its parent's last state, or in reverse from its children's sum."""
        zeros = jnp.zeros(self.state_shape, jnp.float32)
        states = self.lay_out(zeros if given is None else given.astype(jnp.float32))
        if reverse:
            states = jnp.zeros_like(states).at[:, tree.holders].add(states)

        def body(done: Array, carry: Any) -> Any:
            (results, states), chunks = carry, self.chunks
            index = chunks.steps - 1 - done if reverse else done
            number, is_first = chunks.numbers[index], chunks.is_edge(index, last=False)
            other = jnp.where(is_first, tree.sources[number], number)
            state, results = visit(index, states[:, number if reverse else other], results)
            if reverse:
                states = states.at[:, other].add(state)
            return results, states.at[:, number].set(state)

        if not self.is_empty:
            results, states = lax.fori_loop(0, self.chunks.steps, body, (results, states))
        if reverse:
            return results, tree.at_roots(states.reshape(self.state_shape), zeros)
        return results, states[:, tree.holders].reshape(self.state_shape)
