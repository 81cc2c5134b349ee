"""The ways in which a packed batch is described, as `[B, T]` marks on the documents' first tokens.

A row's first token is never marked. Nothing here waits for a GPU.
"""

import torch
from torch import Tensor
from torch.nn import functional

from q7x2_jax._core.refusals import refused_by_offsets
from torch_bridge._transformers.flaws import Flaws

KEYWORDS = "cu_seq_lens_q", "cu_seqlens", "seq_idx"
"""Those that a call has only for a packed batch."""

_UNCLEAR_POSITIONS = (
    "position_ids are neither those of packed documents, which count up by 1 from the same start, "
    "nor clearly those of one sequence. Mark documents with seq_idx or cu_seq_lens_q. One "
    "sequence's positions must never fall, and with gaps or repeats they need an attention_mask."
)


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


def read_positions(
    position_ids: Tensor, batch: int, real: Tensor | None, attention_cuts_at_gaps: bool = False
) -> tuple[Tensor, Flaws]:
    """The starts, where positions go back to 0 or to the row's lowest, and the unclear rows.

    Positions with gaps or repeats are those of one sequence, if they never fall. But without a mask
    or a cache, transformers' attention starts a document at each, while its other layers do not.
    """
    positions = (position_ids[0] if position_ids.ndim == 3 else position_ids).expand(batch, -1)
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real
    before, step = previous_real(real), steps(positions, real)
    lowest = torch.where(real, positions, positions.amax()).amin(1, keepdim=True)
    restarts = (before >= 0) & (step <= 0) & ((positions == lowest) | (positions == 0))
    distance = torch.arange(real.shape[1], device=real.device) - before  # Padding may be counted.
    is_odd = ((before >= 0) & ~restarts & (step != 1) & (step != distance)).any(1)
    is_axes = text_positions(position_ids, batch) is None
    unclear = is_odd if attention_cuts_at_gaps and not is_axes else is_odd & (step < 0).any(1)
    unclear = unclear | (restarts.any(1) & ~(step > 0).any())  # Constant, or single tokens?
    starts = restarts & ~is_odd[:, None]
    if is_axes:  # Within an image they stand still or fall, but all three are 0 only once.
        is_text = (position_ids == position_ids[0]).all(0).all(1)
        starts = torch.where(is_text[:, None], starts, (position_ids == 0).all(0) & (before >= 0))
        unclear = unclear & is_text
    return starts, {_UNCLEAR_POSITIONS: unclear}


def holds_no_numbers(mask: Tensor) -> Tensor:
    """`[B]`: the rows of a mask with values above 1 that look like weights, and not documents."""
    is_scaled = ((mask == 0) | (mask == mask.amax())).all()
    return is_scaled | ((mask % 1 != 0) | (steps(mask.long(), mask != 0) < 0)).any(1)


def steps(values: Tensor, real: Tensor) -> Tensor:
    """For each real token, its value less that of the real one before it. Otherwise 0."""
    before = previous_real(real)
    return torch.where(before >= 0, values - values.gather(1, before.clamp(min=0)), 0)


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
