"""Finds the states that enter each device's part, on all devices at once, in JAX and in torch.

`given` is what the sequences start from on the device where they begin, in float32, or None for 0.
"""

from collections.abc import Callable

from q7x2_jax._core.part import Array, Part


def rule_starts(part: Part, given: Array | None, state: Array, transition: Array) -> Array:
    """The states that the part's sequences start from, in the direction of `part`.

    A part maps the state that enters it affinely, `S ↦ M S + S₀`, and the state's gradient likewise
    in the other direction. These summaries are chained by a parallel prefix scan, in log₂ rounds.

    Args:
        part: This device's.
        given: As above.
        state: S₀ of the sequence that leaves the part, as `[B, Hv, K, V]`.
        transition: Its M.
    """
    peers, state, transition = part.peers, state[:, None], transition[:, None]
    step, linked, distance = -1 if part.reverse else 1, part.passes, 1
    if (own := part.own_start(given)) is not None:
        state = state + peers.product(transition, own)
    while distance < peers.count - 1:
        earlier = peers.shift((state, transition, linked), step * distance)
        state = state + part.where(linked, peers.product(transition, earlier[0]), 0)
        transition, linked = peers.product(transition, earlier[1]), linked & earlier[2]
        distance *= 2
    return part.starts(given, peers.shift(state, step))


def conv_starts(
    part: Part, given: Array | None, memory: int, advance: Callable[[Array | None, Array], Array]
) -> Array:
    """The last `memory` tokens before each of the part's sequences.

    `advance(state, offsets)` is the convolution's float32 state after those of the part's last
    `min(length, memory)` tokens that lie within the offsets.
    """
    peers, size = part.peers, min(part.length, memory)
    offsets, rounds = part.tail_offsets(size), peers.count - 1
    if part.unmasked is None:  # Only short parts pass tokens on.
        rounds = min(rounds, -(-memory // size))
    state = own = part.own_start(given)
    for _ in range(rounds):
        received = peers.shift(advance(state, offsets), 1)
        state = part.where(part.passes, received, 0 if own is None else own)
    return part.starts(given, received)
