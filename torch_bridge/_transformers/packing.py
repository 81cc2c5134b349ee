"""transformers' two descriptions of packed sequences, as `[B, N + 1]` offsets."""

import torch
from torch import Tensor


def packed_offsets(x: Tensor, cu_seq_lens: Tensor | None, seq_idx: Tensor | None) -> Tensor | None:
    """The offsets of the sequences in `x: [B, T, D]`, or None if it is not packed."""
    batch, length = x.shape[:2]
    if cu_seq_lens is not None:
        if cu_seq_lens.ndim != 1 or cu_seq_lens.shape[0] < 2:
            raise ValueError(
                f"cu_seq_lens_q must have shape [N+1] with N ≥ 1, got {list(cu_seq_lens.shape)}"
            )
        offsets = cu_seq_lens.to(x.device)[None]
        if batch == 1:
            return offsets
        # They count through all rows. Each row gets them all, with the others' sequences empty.
        row_starts = torch.arange(batch, dtype=offsets.dtype, device=x.device)[:, None] * length
        return (offsets - row_starts).clamp(0, length)
    if seq_idx is None:
        return None
    if seq_idx.shape != (batch, length):
        raise ValueError(
            f"seq_idx must have shape [B={batch}, T={length}], got {list(seq_idx.shape)}"
        )
    if seq_idx.numel() == 0:
        return None
    numbers = (seq_idx.diff(prepend=seq_idx[:, :1]) != 0).cumsum(1)
    count = int(numbers.max()) + 1  # It sets a shape, so the host has to wait for it.
    wanted = torch.arange(count + 1, device=seq_idx.device).repeat(batch, 1)
    return torch.searchsorted(numbers, wanted, out_int32=True).to(x.device)


def of_last_sequences(states: Tensor, offsets: Tensor) -> Tensor:
    """From a state for each sequence, that of each row's last one that has tokens."""
    batch, count = offsets.shape[0], offsets.shape[1] - 1
    last = (offsets[:, 1:] < offsets[:, -1:]).sum(1)
    return states[torch.arange(batch, device=offsets.device) * count + last]
