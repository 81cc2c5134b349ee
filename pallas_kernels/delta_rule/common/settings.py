"""Launch settings of the delta rule's kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.tiles import Product, Span, block, ceil_div, div, tile_size
from pallas_kernels.delta_rule.common.arguments import Arguments, Tokens
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index

CROWDED = 20.0
"""A chunk is *crowded* if a row of its |KKᵀ ∘ G ∘ βᵀ| sums to more than this, for 64 tokens.

Its keys are then much alike, and its products cancel: most of all where β is near 2, which flips
the state at every token. 16 bits are too few there, so T and what is summed into the state are held
in two parts: a rounded one, and the remainder. So is the state's gradient where the keys read it,
since it piles up in all directions but theirs.
"""
NORM_EPSILON = 1e-6

MOSAIC_KEYS, MOSAIC_VALUES = (96, 128), (128, 192, 256)
"""The head sizes of the Mosaic kernels for one gate a head. They fill up to multiples of 128."""

FEW_TOKENS = 8
"""A sequence of up to so many tokens is faster in the recurrent kernel than in a scan."""

FORGOTTEN = -30.0
"""A log decay from which on nothing of the state is left, in float32.

g is clamped here, since one larger value would cost its running sum all precision.
"""

_SMALLEST_ROUNDED_KEY = 32  # Shorter keys are always much alike, and too few bits would show.


@dataclass(frozen=True)
class Settings:
    """What the kernels are compiled for."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    scale: float
    normalize: bool
    lower_bound: float | None
    product: Product
    chunk: int  # Tokens in a chunk.
    width: int  # Value columns that are taken at a time.
    scan_stages: int
    gradient_stages: int
    gradient_warps: int

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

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


def choose_settings(k: Any, v: Any, *, chunk: int, card: Card, **options: Any) -> Settings:
    """The fastest settings whose tiles fit the card, for k and v of shape `[..., heads, size]`."""
    is_precise = k.dtype == jnp.float32 or k.shape[-1] < _SMALLEST_ROUNDED_KEY
    product = Product.TF32X3 if is_precise else Product.BF16
    # The registers that a row of keys takes, against 128 of them in 16 bits.
    weight = tile_size(k.shape[-1]) / 128 * (4 if product is Product.TF32X3 else 1)
    is_pipelined = card.shared_bytes > 160 * 1024
    longest = 64 if weight <= 1 else 32 if weight <= 2 else 16
    widest = 64 if weight <= 1 else 32 if weight <= 4 else 16
    if weight == 4 and card.capability == 90 and chunk == 64:
        # Whole chunks are faster with few columns. Their gradient kernel fills the shared memory.
        longest, widest, is_pipelined = 64, 16, False
    if 100 <= card.capability < 120:
        # Tiles of 64 rows get Blackwell's own products, which race in loops like ours before
        # Triton 3.8 (triton-lang/triton#10590). XLA does not say which Triton it has.
        longest, widest = min(longest, 32), min(widest, 32)
    chunk, width = min(chunk, longest), min(tile_size(v.shape[-1]), widest)
    return Settings(
        key_heads=k.shape[-2],
        value_heads=v.shape[-2],
        key_size=k.shape[-1],
        value_size=v.shape[-1],
        product=product,
        chunk=chunk,
        width=width,
        scan_stages=2 if is_pipelined else 1,
        gradient_stages=3 if is_pipelined else 1,
        gradient_warps=8 if chunk == 64 else 4,
        **options,
    )


class Split(NamedTuple):
    """A launch argument: how the scans share out a row of tokens."""

    piece: Index  # Tokens in a piece; the pieces of a sequence are scanned side by side.
    stretch: Index  # A program takes the pieces that start in a stretch of this many tokens.
    stretches: Index
    is_narrow: bool = False  # Whether a Mosaic program takes 64 columns of the state, and not 128.


_SHORTEST_PIECE = 16  # Chunks. Below that, joining costs more than it saves.
_MOST_PROGRAMS = 16  # For each multiprocessor, since those that find no sequence are not free.
_SHORT_CHAIN, _LONGEST_CHAIN = 6, 16  # Parts in a row.
_FEW_PARTS = 96  # Of all heads. A trained model needs a third of them, each with two programs.
_LONGEST_STRETCH = 8  # Chunks. Shorter ones even out the load, and longer ones start less often.
_FEWEST_CHANNEL_PIECES = 12


def choose_split(
    settings: Settings, card: Card, rows: int, length: int, count: int | None
) -> Split:
    """Splits rows of `length` tokens and `count` packed sequences so that they fill the card."""
    programs = rows * settings.value_heads * settings.value_blocks
    chunks = ceil_div(length, settings.chunk)
    pieces = min(2 * card.multiprocessors // programs, chunks // _SHORTEST_PIECE)
    # Summaries can more than double the work, and their K × K tile has to fit the registers.
    if pieces < 3 or settings.key_tile > 128:
        pieces = 1
    piece = ceil_div(chunks, pieces) * settings.chunk
    stretch = piece
    if count is not None:
        wanted = min(2 * count - 2, _MOST_PROGRAMS * card.multiprocessors // programs) + pieces
        stretch = ceil_div(chunks, wanted) * settings.chunk
    return Split(piece, stretch, ceil_div(length, stretch))


def choose_fused_split(
    settings: Settings,
    card: Card,
    rows: int,
    length: int,
    count: int | None,
    thin: Callable[[int], int] = lambda room: room,
) -> Split:
    """`choose_split` for Mosaic, whose programs each fill a multiprocessor and start slowly.

    `thin` takes the pieces that the card has room for, and returns the most that pay.
    """
    chunks = ceil_div(length, settings.chunk)
    room = max(card.multiprocessors // (rows * settings.value_heads * settings.wide_blocks), 1)
    pieces = max(min(thin(room), chunks // _SHORTEST_PIECE), 1)
    piece = stretch = ceil_div(chunks, pieces) * settings.chunk
    if count is not None:
        wanted = min(2 * count - 2 + pieces, max(chunks // _SHORTEST_PIECE, room), 4 * room)
        stretch = ceil_div(chunks, wanted) * settings.chunk
    return Split(piece, stretch, ceil_div(length, stretch))


def choose_reverse_split(
    settings: Settings, card: Card, rows: int, length: int, count: int | None
) -> Split:
    """For a scan that shares the card with another. Half of three pieces would leave a gap."""
    return choose_fused_split(
        settings, card, rows, length, count, lambda room: room if room == 3 else room // 2
    )


def choose_channel_split(
    settings: Settings, card: Card, rows: int, length: int, count: int | None
) -> Split:
    """With a gate for each channel, a scan's step is short and few heads forget, so few cuts pay.

    Spare multiprocessors take half of a head's columns instead.
    """
    split = choose_fused_split(
        settings, card, rows, length, count, lambda room: room * (room >= _FEWEST_CHANNEL_PIECES)
    )
    room = card.multiprocessors // (rows * settings.value_heads)
    return split._replace(is_narrow=count is None and 2 <= room < _FEWEST_CHANNEL_PIECES)


def choose_stretch(lanes: int, length: int, at_once: int) -> int:
    """The tokens of a program whose chunks are independent, for whole waves of `at_once`."""
    chunks = ceil_div(length, 64)
    waves = ceil_div(lanes * chunks, at_once * _LONGEST_STRETCH)
    return ceil_div(chunks, max(waves * at_once // lanes, 1)) * 64


def choose_parts(piece: int, cuts: int, heads: int) -> int:
    """The parts in which Mosaic summarises a piece, for the cuts of a row and all rows' heads.

    Each part lengthens the chain that joins them, so short ones pay only on a card that is idle.
    """
    long_ones = min(piece // (_SHORTEST_PIECE * 64), _LONGEST_CHAIN // cuts)
    short_ones = min(
        piece // (_SHORTEST_PIECE * 32), _SHORT_CHAIN // cuts, _FEW_PARTS // (heads * cuts)
    )
    return max(long_ones, short_ones, 1)


def lay_out(
    rows: Rows,
    tokens: Tokens,
    choose: Callable[..., Split] = choose_split,
    *,
    card: Card,
    **options: Any,
) -> tuple[Settings, Rows, Split]:
    """The launch arguments for flat tokens."""
    settings = choose_settings(tokens.k, tokens.v, card=card, **options)
    count = None if rows.offsets is None else rows.count
    return settings, rows, choose(settings, card, len(tokens.k) // rows.length, rows.length, count)


def is_routed(call: Arguments, final_state: bool) -> bool:
    """Whether a chunked call may well hold decode steps; see `routing.py`."""
    if call.indices is not None:
        return True
    if call.offsets is None or (call.state is None and not final_state):
        return False
    return call.tokens.v.shape[1] < 64 * (call.offsets.shape[1] - 1)
