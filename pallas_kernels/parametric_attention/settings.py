"""Launch settings."""

from dataclasses import dataclass

from jax.experimental import pallas as pl

from pallas_kernels.row_tiles import tile_height

LARGEST_WIDTH = 8192


@dataclass(frozen=True)
class Tiling:
    """The rows in a tile and the warps in a program, for the kernels that read whole rows."""

    summary_height: int
    summary_warps: int
    stretches: int  # The most programs of the summary, for each multiprocessor.
    spread_height: int
    spread_warps: int


def tiling(width: int, arrays: int) -> Tiling:
    """For rows of up to `width` channels, read from `arrays` arrays side by side."""
    # Few programs with large tiles, so that a sequence is still in L2 when it is spread.
    warps = min(max(pl.next_power_of_2(width) // 64, 1), 8)
    height = min(tile_height(width, warps * (2048 if arrays == 1 else 1024)), 32)
    return Tiling(height, warps, 32 if width <= 64 else 16, max(height // 2, 1), warps)


def pool_tiling(width: int, arrays: int) -> Tiling:
    """For the pool's forward pass, which spreads nothing."""
    # A short sequence is a chain of small sums, which one warp does without any barrier.
    warps = min(max(pl.next_power_of_2(width) // 256, 1), 16)
    height = min(tile_height(width, warps * (2048 if arrays == 1 else 1024)), 32)
    return Tiling(height, warps, 32, height, warps)
