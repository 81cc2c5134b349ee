"""What `estimate` and `streams` share: a view of each op that torch dispatches."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torch_bridge._core import torch_internals as internals

_LISTS = list, tuple
_UNMARKED_VIEWS = {"_unsafe_view", "_reshape_alias", "unsafe_split", "unsafe_split_with_sizes"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Watcher(internals.TorchDispatchMode):
    """Hands `watch` the same ops with and without `inference_mode`."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # A question to a fake tensor, such as its device.
            return op(*args, **kwargs)
        if internals.is_composite(op):
            with self:
                return internals.run_parts(op, *args, **kwargs)
        return self.watch(op, args, kwargs)

    def watch(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors among an op's arguments or results. Much quicker than a pytree's leaves."""
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    return [x for part in values for x in tensors_in(part)] if isinstance(values, _LISTS) else []


@cache
def short_name(op: Any) -> str:
    """`"add_"` for `aten::add_.Tensor`. An op of another library keeps its namespace."""
    return op.name().removeprefix("aten::").partition(".")[0]


@cache
def is_view(op: Any) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags or short_name(op) in _UNMARKED_VIEWS


def is_allocation(op: Any) -> bool:
    return short_name(op) in _ALLOCATIONS


def written(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The arguments that the op changes in place."""
    return tensors_in(
        [args[i] if i < len(args) else kwargs.get(name) for i, name in _written_places(op)]
    )


@cache
def _written_places(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(internals.schema_arguments(op))
    return [(i, x.name) for i, x in arguments if x.alias_info is not None and x.alias_info.is_write]


def storage(x: Tensor) -> Any:
    """Identifies the storage that a tensor shares with its views."""
    return x.untyped_storage() if x.layout == torch.strided else x
