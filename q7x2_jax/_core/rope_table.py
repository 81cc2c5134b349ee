"""Builds the table of RoPE's angles, with the same bits for JAX and torch."""

from typing import Any

import numpy as np

from q7x2_jax._core.checks import check_count, check_number


def cache_table(xp: Any, max_positions: Any, rotary_dim: Any, base: Any) -> Any:
    """`rope_cache` in float32, as an array of NumPy's or of JAX's."""
    check_count("max_positions", max_positions)
    check_count("rotary_dim", rotary_dim, least=0)
    if rotary_dim % 2:
        raise ValueError(f"rotary_dim must be even, got {rotary_dim}")
    check_number("base", base)
    if base <= 0:
        raise ValueError(f"base must be above 0, got {base}")
    return table_at(xp, xp.arange(max_positions), rotary_dim, base)


def table_at(xp: Any, positions: Any, rotary_dim: int, base: float, slowing: Any = 1) -> Any:
    """The table's rows for these positions. `slowing` multiplies each frequency."""
    # A frequency's last bit shows at far positions, so no device's own `pow` decides it.
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim)
    frequencies = 1 / (float(base) ** exponents.astype(np.float64)).astype(np.float32)
    angles = xp.outer(positions.astype(np.float32), frequencies * np.float32(slowing))
    return xp.concatenate([xp.cos(angles), xp.sin(angles)], axis=1)
