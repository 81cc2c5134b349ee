"""Turns what is wrong with a batch into an error, or into NaN where values cannot be read."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torch_bridge._masks import Padding

Flaws = dict[str, Tensor]
"""For each message, `[B]`: the rows that it concerns."""

_running = threading.local()


def may_wait(tokens: Tensor) -> bool:
    """Whether the host may read values. transformers' own masks do, unless they are recorded."""
    return not (
        torch.compiler.is_compiling()
        or tokens.is_meta
        or (tokens.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def refuse(padding: Padding, flaws: Flaws, can_raise: bool) -> Padding:
    """Raises for the first flaw, or returns the padding with the flawed rows refused."""
    if not flaws:
        return padding
    table = torch.stack(list(flaws.values()))
    if not can_raise:
        return padding.refuse(table.any(0))
    for message, rows in zip(flaws, table.tolist(), strict=True):
        if any(rows):
            raise ValueError(f"in row {rows.index(True)} of the batch, {message}")
    return padding


@contextmanager
def expecting_documents(rows: Tensor | None) -> Iterator[None]:
    """Says which rows are packed, so that a module can notice that its caller did not tell it."""
    outer, _running.packed = getattr(_running, "packed", None), rows
    try:
        yield
    finally:
        _running.packed = outer


def dropped_documents(module: Any, device: torch.device, known: Tensor | None = None) -> Flaws:
    """The rows that the running model found packed, other than those `known` to this module."""
    rows = getattr(_running, "packed", None)
    if rows is None:
        return {}
    message = (
        f"the packed documents' boundaries did not reach {type(module).__name__}. A forward "
        "method above it, such as a trainer's own decoder layer, must pass on its **kwargs."
    )
    return {message: rows.to(device) if known is None else rows.to(device) & ~known}
