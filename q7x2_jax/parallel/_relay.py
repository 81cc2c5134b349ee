"""Finds the state that enters each device's part, on all devices at once.

A part maps the state that enters it affinely, `S ↦ M S + S₀`, and the state's gradient likewise in
the other direction. These summaries are chained by a parallel prefix scan, in log₂ rounds.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from q7x2_jax.parallel._part import Part, where
from q7x2_jax.parallel._peers import Peers

_product = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def relay(peers: Peers, part: Part, given: Array | None, state: Array, transition: Array) -> Array:
    """The states that the part's sequences start from, in the direction of `part`.

    Args:
        peers: The devices.
        part: This one's part.
        given: What the sequences start from on the device where they begin, or None for 0.
        state: S₀ of the sequence that leaves the part, as `[B, 1, Hv, K, V]`.
        transition: Its M.
    """
    step, linked, distance = -1 if part.reverse else 1, part.passes, 1
    if (own := part.own_start(given)) is not None:
        state += _product(transition, own)
    while distance < peers.count - 1:
        earlier = peers.shift((state, transition, linked), step * distance)
        state += where(linked, _product(transition, earlier[0]), 0)
        transition, linked = _product(transition, earlier[1]), linked & earlier[2]
        distance *= 2
    return part.starts(given, peers.shift(state, step))
