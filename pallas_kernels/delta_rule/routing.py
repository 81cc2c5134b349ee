"""Routes a server's packed call: prompts to a scan, and decode steps to the recurrent kernel.

A scan takes a whole chunk's time for one token, and would take such sequences one after another.
The lengths are data, so both kernels are launched, and a table tells them which sequences to take.
The recurrent kernel also takes those with nothing to compute: empty, padding or refused.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.slots import Slots
from pallas_kernels.common.tiles import iota, pick
from pallas_kernels.delta_rule.common.arguments import FEW_TOKENS
from pallas_kernels.runtime.launch import Output, Ref, launch

_SEARCHED = 256  # Sequences that are read at a time.


def route(rows: Rows, slots: Slots, batch: int, *, scans_short: bool) -> Rows:
    count = batch * rows.count
    out = Output((count,), jnp.int32)
    *_, skips = launch(_route, rows, slots, scans_short, out, programs=count)
    return rows._replace(skips=skips)


def _route(rows: Rows, slots: Slots, scans_short: bool, out: Ref) -> None:
    """Writes one sequence's entry of `Rows.skips`."""
    own = pl.program_id(0)
    row = rows.row_of(own)

    def is_taken(number: Array) -> Array:
        is_long = rows.length_of(number) > (0 if scans_short else FEW_TOKENS)
        is_usable = slots.find(number).is_usable
        return is_long if is_usable is None else is_long & is_usable

    def search(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        numbers = jnp.minimum(bounds[0] + iota((_SEARCHED,), 0), bounds[1] - 1)
        return bounds[0] + _SEARCHED, jnp.min(jnp.where(is_taken(numbers), numbers, bounds[1]))

    bounds = own, jnp.int32((row + 1) * rows.count)
    _, found = lax.while_loop(lambda x: x[0] < x[1], search, bounds)
    out[own] = pick(found == own, -1, rows.offset(row, found - row * rows.count))
