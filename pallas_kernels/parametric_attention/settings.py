"""Launch settings."""

from dataclasses import dataclass

from jax.experimental import pallas as pl

from pallas_kernels.common.row_tiles import tile_height

LARGEST_WIDTH = 8192


@dataclass(frozen=True)
class Tiling:
    """The rows in a tile and the warps in a program, for the kernels that read whole rows."""

    summary_height: int
    summary_warps: int
    partitions: int  # The most programs of the summary, for each SM.
    spread_height: int
    spread_warps: int


def tiling(width: int, arrays: int) -> Tiling:
    """For rows of up to `width` channels, read from `arrays` arrays side by side."""
    # Several warps share a sequence, so that it is still in L2 when it is spread. Taller tiles
    # would gain little more, and double the time of sequences of a few rows.
    warps = min(max(pl.next_power_of_2(width) // 64, 1), 8)
    height = min(tile_height(width, warps * (1024 if arrays == 1 else 512)), 32)
    return Tiling(height, warps, 32, min(tile_height(width, warps * 512), 32), warps)


def pool_tiling(width: int, arrays: int, *, backward: bool) -> Tiling:
    """`tiling` for the pooled op."""
    # A short sequence is a chain of small sums, which one warp does without any barrier.
    warps = min(max(pl.next_power_of_2(width) // 256, 1), 16)
    height = min(tile_height(width, warps * (2048 if arrays == 1 else 1024)), 32)
    spread_warps = max(warps, 4)
    spread_height = min(tile_height(width, 1024 * spread_warps), 32)
    return Tiling(height, warps, 8 if backward else 32, spread_height, spread_warps)
