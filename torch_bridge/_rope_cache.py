"""The table of angles that the RoPE op reads."""

import numpy as np
import torch
from torch import Tensor

from q7x2_jax._core.rope_table import cache_table


def rope_cache(
    max_positions: int,
    rotary_dim: int,
    *,
    base: float = 10000.0,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> Tensor:
    """`q7x2_jax.rope_cache` as a tensor on `device`, by default torch's default device.

    Example:
        >>> import torch_bridge
        >>> torch_bridge.rope_cache(8, 4)[0]
        tensor([1., 1., 0., 0.])
    """
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"dtype must be torch's float32, bfloat16 or float16, got {dtype}")
    table = cache_table(np, max_positions, rotary_dim, base)
    return torch.tensor(table, dtype=dtype, device=device)
