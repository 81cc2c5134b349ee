"""Takes one sequence through `drafts.py`, eight tokens at a time, and writes its tokens' states."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.sequences import Sequence
from pallas_kernels.common.slots import Slot
from pallas_kernels.common.tiles import ceil_div
from pallas_kernels.delta_rule.common.arguments import Options, Tokens
from pallas_kernels.delta_rule.common.states import StateIO
from pallas_kernels.delta_rule.recurrent.drafts import DRAFTS, Block, DraftInputs, Drafts, DraftTile
from pallas_kernels.runtime.launch import Index, Ref

_Carry = tuple[DraftInputs, list[Block]]


class DraftLoop(NamedTuple):
    tokens: Tokens
    state_io: StateIO
    out_ref: Ref
    tile: DraftTile
    sequence: Sequence
    options: Options

    def load(self, start: Index) -> DraftInputs:
        bound = self.options.lower_bound
        return DraftInputs.load(self.tokens, bound, self.tile, start, self.sequence.end)

    def run(self, first: DraftInputs, slot: Slot, count: Index, state: list[Block]) -> list[Block]:
        """`first` is loaded beside the state. The result is the last state, if that is stored."""

        def take(index: Array, carry: _Carry) -> _Carry:
            start, (inputs, state) = self.sequence.start + index * DRAFTS, carry
            drafts = Drafts.solve(inputs, state, normalize=self.options.normalize)
            drafts.store_output(
                self.out_ref, self.tile, start, self.sequence.end, self.options.scale
            )
            goes_on = start + DRAFTS < self.sequence.end
            state = self._advance(drafts, slot, start, goes_on, state)
            blank = jax.tree.map(jnp.zeros_like, inputs)
            return lax.cond(goes_on, lambda: self.load(start + DRAFTS), lambda: blank), state

        return lax.fori_loop(0, ceil_div(count, DRAFTS), take, (first, state))[1]

    def _advance(
        self, drafts: Drafts, slot: Slot, start: Index, goes_on: Array, state: list[Block]
    ) -> list[Block]:
        """Moves the state on to each token that has a slot, and to the last if that is needed."""
        buffers, slots = self.state_io.buffers, self.state_io.slots
        count = jnp.minimum(self.sequence.end - start, DRAFTS)
        needs_last = goes_on | (buffers.final is not None and not slots.is_by_token)

        def visit(token: Array, carry: tuple[list[Block], Array]) -> tuple[list[Block], Array]:
            is_due = needs_last & (token == count - 1)
            if slots.is_by_token:
                target, writes = slots.target(slot, start - self.sequence.start + token)
                assert writes is not None
                is_due |= writes

            def advance() -> tuple[list[Block], Array]:
                state = drafts.advance(*carry, token + 1)
                if slots.is_by_token:
                    self.tile.write(buffers.final, target, state, writes)
                return state, token + 1

            return lax.cond(is_due, advance, lambda: carry)

        return lax.fori_loop(0, count, visit, (state, jnp.int32(0)))[0]
