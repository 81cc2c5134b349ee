"""What the backward passes of the chunked kernels do before and after their scans."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from pallas_kernels.common.sequences import flat_rows, flatten, unflatten
from pallas_kernels.common.stored import Stored
from pallas_kernels.delta_rule.common.arguments import COUNT, Arguments, Tokens
from pallas_kernels.delta_rule.common.edges import Edges, StateOrder
from pallas_kernels.delta_rule.common.gates import activated, raw_gradients
from pallas_kernels.runtime.launch import Output


class Ends(NamedTuple):
    """The edges of the two scans: one starts from the state, and one from its last gradient."""

    forward: Edges
    reverse: Edges


Differentiate = Callable[..., tuple[Tokens, Stored]]
"""Takes the rows, flat tokens, dO, the `Ends` and the options. Parameters' gradients are by row."""


def backward(
    differentiate: Differentiate,
    *arrays: Any,
    final_state: bool,
    values_first: bool,
    **options: Any,
) -> tuple[Array | None, ...]:
    """The gradients of the `Tokens`, and of the initial state."""
    call, (d_out, d_final) = Arguments.of(*arrays[:COUNT]), arrays[COUNT:]
    (batch, length, _, value_size), key_size = call.tokens.v.shape, call.tokens.k.shape[3]
    order, state = StateOrder(key_size, value_size, values_first), call.state
    ends = Ends(
        Edges(order, Stored.of(state, None)),
        Edges(order, Stored.of(d_final, None if state is None else Output.like(state))),
    )
    rows, tokens, bound = (
        flat_rows(length, call.offsets),
        call.tokens.flat(),
        options["lower_bound"],
    )
    found, stored = differentiate(rows, activated(tokens, bound), *flatten(d_out), ends, **options)
    if not tokens.has_channel_gates:
        dg, d_a_log, d_bias = raw_gradients(tokens, bound, found.g, batch, options["card"])
        found = found._replace(g=dg, a_log=d_a_log, dt_bias=d_bias)
    return *unflatten(batch, *found[:5]), *found[5:], stored.result(state)
