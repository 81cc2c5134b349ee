"""Marks the results of a forward pass's launches that its backward pass needs too.

Both passes compute a residual with the same launches, and give it the same name. Under `jax.jit`,
XLA merges those launches. The bridge hands the named arrays from one pass to the other.

They are not outputs of the op's primitive, because their shapes depend on the card and on the
sharding, which are known only when it is lowered.
"""

from typing import TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

_Arrays = TypeVar("_Arrays")


def residual(name: str, arrays: _Arrays) -> _Arrays:
    """Returns an array, or a tree of them, unchanged. `name` must be unique within the op."""
    leaves, tree = jax.tree.flatten(arrays)
    named = [checkpoint_name(x, f"{name} {i}") for i, x in enumerate(leaves)]
    return jax.tree.unflatten(tree, named)
