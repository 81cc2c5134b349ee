"""Lays a row's prefix tree out in depth-first order, in which each subtree is one run of tokens.

Token i then sees token j if `j ≤ i < end of j's subtree`, which is the mask that attention takes.
Sums along paths and over subtrees double their reach in each round, so any depth takes log N.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from q7x2_jax._ops.common.sequences import sequence_numbers
from q7x2_jax._ops.common.tree import Ancestry


class DepthFirst(NamedTuple):
    """A row in that order, with its padding at the end.

    Attributes:
        order: The caller's place of each token.
        positions: Each token's place on its path from the root. 0 for padding.
        ends: The place after each token's subtree.
        previous: The place of the token before each on its path, if it has one.
    """

    offsets: Int[Array, " N+1"]
    parents: Int[Array, " N"]
    order: Int[Array, " T"]
    positions: Int[Array, " T"]
    ends: Int[Array, " T"]
    previous: Int[Array, " T"]


def depth_first(offsets: Int[Array, " N+1"], parents: Int[Array, " N"], length: int) -> DepthFirst:
    count, lengths = len(parents), jnp.diff(offsets)
    jumps = [jnp.where(parents < 0, count, parents)]  # To the ancestor 1, 2, 4, … levels up.
    for _ in range(count.bit_length() - 1):
        jumps.append(jumps[-1].at[jumps[-1]].get(mode="fill", fill_value=count))

    def along_paths(x: Array) -> Array:
        for jump in jumps:
            x += x.at[jump].get(mode="fill", fill_value=0)
        return x

    sizes = jnp.ones_like(parents)  # Of the subtrees, in sequences.
    for jump in jumps:
        sizes = sizes.at[jump].add(sizes, mode="drop")
    families = jnp.argsort(parents, stable=True)
    passed = jnp.cumsum(sizes[families], dtype=jnp.int32) - sizes[families]
    is_eldest = jnp.diff(parents[families], prepend=-2) != 0
    under_elders = passed - lax.cummax(jnp.where(is_eldest, passed, 0))
    numbers = along_paths(jnp.ones_like(parents).at[families].add(under_elders)) - 1

    originals = jnp.argsort(numbers)
    bounds = jnp.cumulative_sum(lengths[originals], dtype=jnp.int32, include_initial=True)
    renumbered = jnp.where(parents < 0, -1, numbers[parents])[originals]
    sources = Ancestry.of(bounds[None], renumbered[None]).sources

    places = jnp.arange(length, dtype=jnp.int32)
    real, spare = places < bounds[-1], places - bounds[-1]
    own = jnp.minimum(sequence_numbers(bounds[None], length)[0], count - 1)
    original, within = originals[own], places - bounds[own]
    return DepthFirst(
        bounds,
        renumbered,
        jnp.where(real, offsets[original] + within, jnp.where(spare < offsets[0], spare, places)),
        jnp.where(real, (along_paths(lengths) - lengths)[original] + within, 0),
        jnp.where(real, bounds[own + sizes[original]], places + 1),
        jnp.maximum(jnp.where(within > 0, places, bounds[sources[own] + 1]) - 1, 0),
    )
