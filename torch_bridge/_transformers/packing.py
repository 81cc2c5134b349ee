"""The ways in which a packed batch is described, as `[B, T]` marks on the documents' first tokens.

A row's first token is never marked. Nothing here waits for a GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from q7x2_jax._core.refusals import refused_by_offsets


def starts_of_offsets(cu_seq_lens: Tensor, batch: int, length: int) -> Tensor:
    """Tokens before the first offset and after the last one count as documents too."""
    _check_offsets(cu_seq_lens)
    marks = cu_seq_lens.new_zeros(batch * length + 1, dtype=torch.bool)
    marks = marks.index_fill(0, cu_seq_lens.long().clamp(0, batch * length), True)
    return functional.pad(marks[:-1].view(batch, length)[:, 1:], (1, 0))


def starts_of_numbers(seq_idx: Tensor, batch: int, length: int) -> Tensor:
    if seq_idx.shape != (batch, length):
        raise ValueError(
            f"seq_idx must have shape [B={batch}, T={length}], got {list(seq_idx.shape)}"
        )
    return seq_idx.diff(prepend=seq_idx[:, :1]) != 0


def text_positions(position_ids: Tensor, batch: int) -> Tensor | None:
    """The `[B, T]` positions that count tokens. Three rows hold only time, height and width."""
    if position_ids.ndim == 3 and len(position_ids) == 3:
        return None
    return (position_ids[0] if position_ids.ndim == 3 else position_ids).expand(batch, -1)


def starts_of_positions(position_ids: Tensor, batch: int, real: Tensor | None) -> Tensor:
    """By the rule of transformers' attention: a document's positions go up in steps of 1."""
    positions = text_positions(position_ids, batch)
    if positions is None:  # Within an image they stand still, but all three are 0 only once.
        at_zero = (position_ids == 0).all(0).expand(batch, -1)
        return at_zero & (previous_real(torch.ones_like(at_zero) if real is None else real) >= 0)
    if real is None:
        return positions.diff(prepend=positions[:, :1] - 1) != 1
    # Padding has any position, and may or may not be counted. So here they must fall back.
    before = previous_real(real)
    return (before >= 0) & (positions <= positions.gather(1, before.clamp(min=0)))


def read_square_mask(mask: Any, batch: int, length: int, past: Any, device: Any) -> Any:
    """The real tokens and the starts, from a mask that says which keys each query sees."""
    rows = torch.arange(batch, device=device)[:, None]
    tokens = torch.arange(length, device=device).expand(batch, -1)

    def sees(keys: Tensor) -> Tensor:
        if not isinstance(mask, Tensor):  # Flex attention's.
            return mask.mask_mod(rows, torch.zeros_like(rows), tokens, past + keys)
        return _is_visible(mask.expand(batch, -1, length, -1)[rows, 0, tokens, past + keys])

    real = sees(tokens)
    before = previous_real(real)
    return real, (before >= 0) & ~sees(before.clamp(min=0))


def looks_across(mask: Tensor, numbers: Tensor, real: Tensor) -> Tensor:
    """`[B]`: whether a 4-D mask lets a real token see another document of the same call."""
    visible = _is_visible(mask[:, 0, :, : numbers.shape[1]]) & real[:, :, None]
    return (visible & (numbers[:, :, None] != numbers[:, None, :])).flatten(1).any(1)


def previous_real(real: Tensor) -> Tensor:
    """For each real token, the index of the real one before it. Otherwise −1."""
    own = torch.where(real, torch.arange(real.shape[1], device=real.device), -1)
    return torch.where(real, functional.pad(own.cummax(1).values[:, :-1], (1, 0), value=-1), -1)


def offsets_by_row(cu_seq_lens: Tensor, batch: int, length: int) -> Tensor:
    """`[B, N + 1]` offsets, from transformers' that count through all rows."""
    _check_offsets(cu_seq_lens)
    offsets = cu_seq_lens[None]
    if batch == 1:
        return offsets
    # Each row gets them all, with the others' sequences empty. Bad ones must stay bad.
    row_starts = torch.arange(batch, dtype=offsets.dtype, device=offsets.device)[:, None] * length
    is_bad = refused_by_offsets(offsets, batch * length)[:, None]
    return torch.where(is_bad, offsets.clamp(max=-1), (offsets - row_starts).clamp(0, length))


def _check_offsets(cu_seq_lens: Tensor) -> None:
    if cu_seq_lens.ndim != 1 or cu_seq_lens.shape[0] < 2:
        raise ValueError(
            f"cu_seq_lens_q must have shape [N+1] with N ≥ 1, got {list(cu_seq_lens.shape)}"
        )


def _is_visible(entries: Tensor) -> Tensor:
    """Which keys a mask shows. A float mask hides one by adding a large negative number."""
    return entries > -1e3 if entries.is_floating_point() else entries != 0
