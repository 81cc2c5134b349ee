"""Shares out the sequences of a server's packed call: prompts to a scan, decode steps to the
recurrent kernel. A scan takes a whole chunk's time for one token, and its programs would take such
sequences one after another.

The lengths are data, so both kernels are launched, and a table tells them which sequences to take.
The recurrent kernel also takes those with nothing to compute: empty, padding or refused.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, flat_rows, unflatten
from pallas_kernels.common.slots import Slots
from pallas_kernels.common.stored import Stored
from pallas_kernels.common.tiles import all_of, iota, pick
from pallas_kernels.delta_rule.common.arguments import Arguments
from pallas_kernels.delta_rule.common.edges import Edges, StateOrder
from pallas_kernels.delta_rule.common.gates import activated
from pallas_kernels.delta_rule.common.settings import FEW_TOKENS, is_routed
from pallas_kernels.delta_rule.triton.recurrent import recur
from pallas_kernels.runtime.launch import InPlace, Output, Ref, launch

_SEARCHED = 256  # Sequences that are read at a time.

Scan = Callable[..., tuple[Array, Stored]]
"""Takes the rows, flat tokens, the edges, the output and the options."""


def forward(
    scan: Scan, *arrays: Any, final_state: bool, values_first: bool, chunk: int, **options: Any
) -> tuple[Array, Array | None]:
    """The chunked rule's forward pass: the output, and the final states or the pool."""
    call = Arguments.of(*arrays)
    (batch, length, _, value_size), key_size = call.tokens.v.shape, call.tokens.k.shape[3]
    rows, tokens = flat_rows(length, call.offsets), call.tokens.flat()
    slots = Slots.of(rows, call.indices, call.state, checked=True)
    edges = Edges(StateOrder(key_size, value_size, values_first), call.stored(final_state), slots)
    out: Any = Output.like(tokens.v)
    if is_routed(call, final_state):
        count = batch * rows.count
        *_, skips = launch(_route, rows, slots, Output((count,), jnp.int32), programs=count)
        rows = rows._replace(skips=skips)
        out, stored = recur(rows, tokens, edges, **options)
        out, edges = InPlace(out), edges._replace(stored=stored.resumed())
    tokens = activated(tokens, options["lower_bound"])
    out, stored = scan(rows, tokens, edges, out, chunk=chunk, **options)
    return unflatten(batch, out)[0], stored.result(call.final(values_first))


def _route(rows: Rows, slots: Slots, out: Ref) -> None:
    """Writes one sequence's entry of `Rows.skips`."""
    own = pl.program_id(0)
    row = rows.row_of(own)

    def is_taken(number: Array) -> Any:
        return all_of(rows.length_of(number) > FEW_TOKENS, slots.find(number).is_usable)

    def search(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        numbers = jnp.minimum(bounds[0] + iota((_SEARCHED,), 0), bounds[1] - 1)
        return bounds[0] + _SEARCHED, jnp.min(jnp.where(is_taken(numbers), numbers, bounds[1]))

    bounds = own, jnp.int32((row + 1) * rows.count)
    _, found = lax.while_loop(lambda x: x[0] < x[1], search, bounds)
    out[own] = pick(found == own, -1, rows.offset(row, found - row * rows.count))
