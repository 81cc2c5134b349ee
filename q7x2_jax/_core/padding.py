"""Where a layer's real tokens are, for JAX arrays and torch tensors alike.

The ops skip padding only around their sequences. So a mask's real tokens are moved to the end of
their row, which closes its holes, and the results are moved back.
"""

from types import ModuleType

from q7x2_jax._core.layer import Array
from q7x2_jax._core.refusals import refused_by_offsets


def compact(xp: ModuleType, real: Array, positions: Array) -> tuple[Array, Array]:
    """For `[B, T]` flags, each token's place after the move, and each row's first real place."""
    hidden = (~real).cumsum(1, dtype=xp.int32)
    start = hidden[:, -1:]
    return xp.where(real, positions + (start - hidden), hidden - 1), start


def within_offsets(offsets: Array, positions: Array, length: int) -> Array:
    """The tokens that are not padding. The NaN of a refused row must not be cleared as padding."""
    within = (offsets[:, :1] <= positions) & (positions < offsets[:, -1:])
    return within | refused_by_offsets(offsets, length)[:, None]
