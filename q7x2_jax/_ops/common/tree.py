"""Which sequence of a prefix tree holds the state that another one goes on from."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Ancestry(NamedTuple):
    """For the sequences of all rows, which are numbered end to end.

    Attributes:
        holders: The sequence itself if it has tokens or is a root, or else its parent's holder.
        sources: The holder of its parent. For a root, the sequence itself.
    """

    holders: Array
    sources: Array
    is_root: Array

    @classmethod
    def of(cls, offsets: Array, parents: Array) -> "Ancestry":
        own = jnp.arange(parents.size, dtype=jnp.int32).reshape(parents.shape)
        above = jnp.where(parents < 0, own, own[:, :1] + parents).ravel()
        holders = jnp.where(jnp.diff(offsets).ravel() > 0, own.ravel(), above)
        for _ in range(parents.shape[1].bit_length()):  # Each round doubles the distance.
            holders = holders[holders]
        return cls(holders, holders[above], parents.ravel() < 0)

    def entering(self, given: Array | None, finals: Array) -> Array:
        """The `[B, N, ...]` states that the sequences start from."""
        flat = finals.reshape(len(self.sources), *finals.shape[2:])
        return self.at_roots(
            0 if given is None else given, flat[self.sources].reshape(finals.shape)
        )

    def at_roots(self, own: Array | int, others: Array) -> Array:
        is_root = self.is_root.reshape(others.shape[:2] + (1,) * (others.ndim - 2))
        return jnp.where(is_root, own, others)
