"""Finds the state that enters each device's part, on all devices at once.

A part maps the state that enters it affinely, `S ↦ M S + S₀`, and the state's gradient likewise in
the other direction. Where the decay has forgotten all that came before, M is 0, and S₀ needs only
the tokens up to that horizon. The devices agree on the cheapest of three ways that is exact:

1. Every horizon lies within `EDGE` tokens of its cut. S₀ comes from those, and goes next door.
2. Every horizon lies within its part. The same, with the tokens beyond the horizon as padding.
3. Some state outlasts a part. M is found too, and the summaries are chained in log₂ rounds.

Padding alone could serve all three, but an op fills its whole output even then. The branch costs
less: on a GPU, the host waits for one flag.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.delta_rule.common.settings import FORGOTTEN
from q7x2_jax.parallel._part import Part, where, zeros
from q7x2_jax.parallel._peers import Peers

EDGE = 1024

_product = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def relay(
    peers: Peers,
    part: Part,
    retention: Callable[[int], Array],
    summarize: Callable[[int, Array], Array],
    find_transition: Callable[[Array], Array],
) -> tuple[Array, Array]:
    """The entering state `[B, 1, Hv, K, V]`, and this part's M, which is 0 if none was needed.

    Args:
        peers: The devices.
        part: This one's part, and the direction.
        retention: For an edge of so many tokens, `[B, tokens, ...]`: bounds on the log of the share
            of a state that outlasts each token.
        summarize: S₀ of an edge of so many tokens, within `[B, 2]` offsets.
        find_transition: M of the whole part, within such offsets.
    """
    step = -1 if part.reverse else 1

    def search(size: int) -> tuple[Array, Array]:
        """Returns offsets around the tokens within the horizon, and whether they suffice."""
        horizon, own = _horizon(retention(size), part.reverse), part.leaving_tokens
        suffices = (horizon <= size) | ((own <= size) & ~part.passes)
        return part.edge_offsets(jnp.minimum(horizon, own).clip(max=size), size), suffices

    def next_door(state: Array) -> tuple[Array, Array]:
        return peers.shift(state, step), zeros(state, state.shape[-2])

    def whole() -> tuple[Array, Array]:
        offsets, suffices = search(part.length)

        def chained(state: Array) -> tuple[Array, Array]:
            transition = find_transition(offsets)
            return peers.shift(
                _chain(peers, step, state, transition, part.passes), step
            ), transition

        return lax.cond(peers.agree(suffices), next_door, chained, summarize(part.length, offsets))

    if part.length <= EDGE:
        return whole()
    offsets, suffices = search(EDGE)
    return lax.cond(peers.agree(suffices), lambda: next_door(summarize(EDGE, offsets)), whole)


def _horizon(retention: Array, reverse: bool) -> Array:
    """`[B]`: how many tokens from the cut it takes all heads to forget, or one more than all."""
    size = retention.shape[1]
    distances = jnp.arange(1, size + 1, dtype=jnp.int32)[:: 1 if reverse else -1]
    forgotten = lax.cumsum(retention, axis=1, reverse=not reverse) <= FORGOTTEN
    heads = tuple(range(2, retention.ndim))
    # Time is reduced first, since the heads may be on several devices.
    by_head = jnp.where(forgotten, jnp.expand_dims(distances, (0, *heads)), size + 1).min(axis=1)
    return by_head.max(axis=tuple(range(1, by_head.ndim)))


def _chain(peers: Peers, step: int, state: Array, transition: Array, linked: Array) -> Array:
    """Finds the state that leaves each part, by a parallel prefix scan over the summaries."""
    distance = 1
    while distance < peers.count - 1:
        earlier = peers.shift((state, transition, linked), step * distance)
        state += where(linked, _product(transition, earlier[0]), 0)
        transition, linked = _product(transition, earlier[1]), linked & earlier[2]
        distance *= 2
    return state
