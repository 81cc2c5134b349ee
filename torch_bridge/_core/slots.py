"""Runs a call on a copy of the slots that it names, where it cannot work on the pool itself.

Only what the call has changed is written back, since other threads may use the other slots. None of
this waits for a GPU.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from q7x2_jax._core.declaration import Role
from q7x2_jax._core.refusals import PAST_ANY_POOL
from torch_bridge._core.definition import Definition

_BITS = {2: torch.int16, 4: torch.int32}
_NAMING = Role.SLOTS, Role.STARTS, Role.SNAPSHOTS


def on_named_slots(
    definition: Definition, tensors: Sequence[Any], run: Callable[[list[Any]], list[Tensor]]
) -> list[Tensor]:
    """`run` must leave its tensors as they are, and return the new pools after its results."""
    tensors, pools = list(tensors), [tensors[i] for i in definition.pools]
    roles, size = definition.roles, len(pools[0])
    given = {i: x.long() for i, x in enumerate(tensors) if roles[i] in _NAMING and x is not None}
    named = torch.cat([x.flatten() for x in given.values()]).sort().values
    for i, x in given.items():  # A slot's first place among the named ones stands for it.
        places = torch.searchsorted(named, x.contiguous())
        tensors[i] = torch.where(x < 0, -1, torch.where(x < size, places, PAST_ANY_POOL))
    slots = named.clamp(0, size - 1)
    for i, pool in zip(definition.pools, pools, strict=True):
        tensors[i] = pool[slots]
    results = run(tensors)
    for i, pool, after in zip(definition.pools, pools, results[-len(pools) :], strict=True):
        _write_changes(pool, slots, tensors[i], after)
    return results[: -len(pools)]


def _write_changes(pool: Tensor, slots: Tensor, before: Tensor, after: Tensor) -> None:
    bits = _BITS[pool.element_size()]
    change = after.view(bits) - before.view(bits)
    if pool.is_cpu:
        has_changed = change.flatten(1).any(1)
        pool[slots[has_changed]] = after[has_changed]
    else:
        # To leave rows out, the host would have to count them. They add 0 to the bits instead,
        # atomically, which undoes nobody's write.
        pool.view(bits).index_add_(0, slots, change)
