"""The tile sizes and precision that the chunked kernels are compiled for."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.tiles import Span, block, ceil_div, div, tile_size
from pallas_kernels.delta_rule.common.arguments import Options, Tokens
from pallas_kernels.delta_rule.scan.nodes import Nodes
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index

_SMALLEST_ROUNDED_KEY = 32  # Shorter keys are always correlated, and too few bits would show.


@dataclass(frozen=True)
class Settings:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    scale: float
    normalize: bool
    lower_bound: float | None
    invariant: bool  # As in `Options`.
    matmul: Matmul
    chunk: int  # Tokens in a chunk.
    stride: int  # Tokens from one state that a backward pass's scans write to the next.
    width: int  # Value columns that are taken at a time.
    scan_stages: int
    gradient_stages: int
    gradient_warps: int

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def compensates_all(self) -> bool:
        """Whether a chunk is ill-conditioned depends on its later tokens."""
        return self.invariant and self.matmul is Matmul.BF16

    @property
    def scan_warps(self) -> int:
        return max(self.width // 16, 4)

    @property
    def key_tile(self) -> int:
        return tile_size(self.key_size)

    @property
    def value_blocks(self) -> int:
        return ceil_div(self.value_size, self.width)

    @property
    def keys(self) -> Span:
        return block(0, self.key_tile, self.key_size)

    @property
    def wide_blocks(self) -> int:
        """The blocks of 128 value columns, which the Mosaic kernels take at a time."""
        return ceil_div(self.value_size, 128)

    @property
    def members(self) -> int:
        """Those of all value heads of one key head."""
        return self.group * self.wide_blocks

    @property
    def summary_blocks(self) -> int:
        """The blocks of columns of a summary's S₀, and then of its M."""
        return self.value_blocks + ceil_div(self.key_size, self.width)

    def summary_columns(self, block: Index) -> tuple[Span, Span]:
        """A block's columns of S₀ and of M. M's lie past the last value, where a load gives 0."""
        value, key = block * self.width, (block - self.value_blocks) * self.width
        return (
            Span(value, self.width, self.value_size - value),
            Span(key, self.width, self.key_size - key),
        )

    def values(self, index: Index) -> Span:
        return block(index, self.width, self.value_size)

    def key_head(self, head: Index) -> Index:
        return div(head, self.group)


class Problem(NamedTuple):
    """A pass over flat tokens, before its launches. In a tree, the rows' sequences are `nodes`."""

    settings: Settings
    card: Card
    rows: Rows
    tokens: Tokens
    nodes: Nodes | None = None

    @property
    def batch(self) -> int:
        return len(self.tokens.v) // self.rows.length

    def with_values(self, values: Array) -> "Problem":
        return self._replace(tokens=self.tokens._replace(v=values))


def choose_settings(tokens: Tokens, options: Options) -> Settings:
    """The fastest settings whose tiles fit the card."""
    k, v, chunk, card = tokens.k, tokens.v, options.chunk, options.card
    is_precise = k.dtype == jnp.float32 or k.shape[-1] < _SMALLEST_ROUNDED_KEY
    matmul = Matmul.TF32X3 if is_precise else Matmul.BF16
    # The registers that a row of keys takes, against 128 of them in 16 bits.
    weight = tile_size(k.shape[-1]) / 128 * (4 if matmul is Matmul.TF32X3 else 1)
    is_pipelined = card.shared_bytes > 160 * 1024
    longest = 64 if weight <= 1 else 32 if weight <= 2 else 16
    widest = 64 if weight <= 1 else 32 if weight <= 4 else 16
    if weight == 4 and card.capability == 90 and chunk == 64:
        # Whole chunks are faster with few columns. Their gradient kernel fills the shared memory.
        longest, widest, is_pipelined = 64, 16, False
    if 100 <= card.capability < 120:
        # Tiles of 64 rows get Blackwell's own matmuls, which race in loops like ours before
        # Triton 3.8 (triton-lang/triton#10590). XLA does not say which Triton it has.
        longest, widest = min(longest, 32), min(widest, 32)
    chunk, width = min(chunk, longest), min(tile_size(v.shape[-1]), widest)
    return Settings(
        key_heads=k.shape[-2],
        value_heads=v.shape[-2],
        key_size=k.shape[-1],
        value_size=v.shape[-1],
        scale=options.scale,
        normalize=options.normalize,
        lower_bound=options.lower_bound,
        invariant=options.invariant,
        matmul=matmul,
        chunk=chunk,
        stride=chunk,
        width=width,
        scan_stages=2 if is_pipelined and not options.invariant else 1,  # Remainders take room.
        gradient_stages=3 if is_pipelined else 1,
        gradient_warps=8 if chunk == 64 else 4,
    )
