"""How the scans divide rows among programs, so that they fill the card."""

from collections.abc import Callable
from typing import NamedTuple

from pallas_kernels.common.tiles import ceil_div
from pallas_kernels.delta_rule.scan.settings import Problem
from pallas_kernels.runtime.launch import Index


class Schedule(NamedTuple):
    """A launch argument: how a scan divides a row of tokens."""

    split_size: Index  # Tokens in a split; a sequence's splits are scanned in parallel.
    partition_size: Index  # A program takes the splits that start in its partition.
    partitions: Index
    is_narrow: bool = False  # Whether a Mosaic program takes 64 columns of the state, and not 128.


_SHORTEST_SPLIT = 16  # Chunks. Below that, joining costs more than it saves.
_MOST_PROGRAMS = 16  # For each SM, since those that find no sequence are not free.
_SHORT_CHAIN, _LONGEST_CHAIN = 6, 16  # Subsplits in a row.
_FEW_SUBSPLITS = 96  # Of all heads. A trained model needs a third of them, each with two programs.
_LONGEST_PARTITION = 16  # Steps. Shorter ones even out the load, and longer ones start less often.


def choose_schedule(problem: Problem) -> Schedule:
    """For a Triton scan."""
    settings, card, rows = problem.settings, problem.card, problem.rows
    programs = problem.batch * settings.value_heads * settings.value_blocks
    chunks = ceil_div(rows.length, settings.chunk)
    splits = min(2 * card.multiprocessors // programs, chunks // _SHORTEST_SPLIT)
    # Summaries can more than double the work, and their K × K tile has to fit the registers.
    if splits < 3 or settings.key_tile > 128:
        splits = 1
    wanted = min(2 * rows.count - 2, _MOST_PROGRAMS * card.multiprocessors // programs) + splits
    return _divide(problem, splits, wanted)


def choose_mosaic_schedule(problem: Problem, limit: Callable[[int], int]) -> Schedule:
    """For a Mosaic scan, whose programs each fill an SM and start slowly.

    `limit` takes the number of splits that the card has room for, and returns the most that pay.
    """
    settings, card, rows = problem.settings, problem.card, problem.rows
    chunks, heads = ceil_div(rows.length, settings.chunk), problem.batch * settings.value_heads
    room = max(card.multiprocessors // (heads * settings.wide_blocks), 1)
    splits = max(min(limit(room), chunks // _SHORTEST_SPLIT), 1)
    most = min(max(chunks // _SHORTEST_SPLIT, room), 4 * room)
    if settings.invariant and rows.skips is not None:  # A server's call: short, and half padding.
        most *= 4
    return _divide(problem, splits, min(2 * rows.count - 2 + splits, most))


def choose_node_size(problem: Problem) -> int:
    """The most tokens in a node of a tree: few enough for two waves of programs."""
    settings, chunks = problem.settings, ceil_div(problem.rows.length, 64)
    room = 2 * problem.card.multiprocessors // (problem.batch * settings.value_heads)
    return (
        ceil_div(chunks, max(min(room, chunks * 64 // (_SHORTEST_SPLIT * settings.chunk)), 1)) * 64
    )


def _divide(problem: Problem, splits: int, partitions_if_packed: int) -> Schedule:
    settings, rows, nodes = problem.settings, problem.rows, problem.nodes
    strides = ceil_div(rows.length, settings.stride)
    if nodes is not None:  # They are split already.
        return Schedule(strides * settings.stride, nodes.size, ceil_div(rows.length, nodes.size))
    if settings.invariant:  # The split points would depend on the batch.
        splits = 1
    partitions = splits if rows.offsets is None else partitions_if_packed
    split, partition = (ceil_div(strides, x) * settings.stride for x in (splits, partitions))
    return Schedule(split, partition, ceil_div(rows.length, partition))


def choose_partition_size(heads: int, length: int, at_once: int, step: int = 64) -> int:
    """The tokens of a program whose steps are independent, for whole waves of `at_once`."""
    steps = ceil_div(length, step)
    waves = ceil_div(heads * steps, at_once * _LONGEST_PARTITION)
    return ceil_div(steps, max(waves * at_once // heads, 1)) * step


def choose_subsplits(split: int, points: int, heads: int) -> int:
    """How many subsplits Mosaic makes of a split, for a row's split points and all rows' heads.

    Each lengthens the chain that joins them, so short ones pay only on a card that is idle.
    """
    long_ones = min(split // (_SHORTEST_SPLIT * 64), _LONGEST_CHAIN // points)
    short_ones = min(
        split // (_SHORTEST_SPLIT * 32), _SHORT_CHAIN // points, _FEW_SUBSPLITS // (heads * points)
    )
    return max(long_ones, short_ones, 1)
