"""Tells, before anything runs, whether one of this package's functions can serve a call."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from q7x2_jax._core.checks import Spec
from torch_bridge._core.torch_internals import without_modes
from torch_bridge.fla._arguments import UnknownKeywordError
from torch_bridge.fla._context import context_obstacle

_UNREAD = "cu_seqlens_cpu", "chunk_indices"


def obstacle(function: Callable[..., Any], call: dict[str, Any]) -> str | None:
    """Why it cannot, if so."""
    call = {name: x for name, x in call.items() if name not in _UNREAD}
    devices = {x.device for x in call.values() if isinstance(x, Tensor)}
    if len(devices) != 1 or not _is_served(*devices):
        found = ", ".join(sorted(map(str, devices)))
        return f"it needs one CPU or NVIDIA GPU of compute capability 8.0 or more, got {found}"
    context, errors = call.pop("cp_context", None), (NotImplementedError, TypeError, ValueError)
    if context is not None and (reason := context_obstacle(context)):
        return reason
    # All ranks must take the same back end. If one has a bad argument, q7x2 raises on all.
    declined = errors if context is None else (NotImplementedError, UnknownKeywordError)
    kinds = [(k, Spec(x.shape, x.dtype) if isinstance(x, Tensor) else x) for k, x in call.items()]
    try:
        return _error_on_meta(function, tuple(kinds), declined)
    except errors as error:  # One that is not declined, or an argument that has no hash.
        return str(error) if context is None else None


@lru_cache
def _is_served(device: torch.device) -> bool:
    if device.type != "cuda":
        return device.type == "cpu"
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


@lru_cache(maxsize=256)
def _error_on_meta(
    function: Callable[..., Any], kinds: tuple[tuple[str, Any], ...], errors: Any
) -> str | None:
    """Makes the call on tensors without data, which runs all its checks and no kernel."""
    with without_modes():  # Selective checkpointing counts ops, and would not see these again.
        call = {
            name: torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Spec) else x
            for name, x in kinds
        }
        try:
            function(**call)
        except errors as error:
            return str(error)
    return None
