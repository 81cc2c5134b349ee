"""Merges a prefix tree's chains, in which each sequence is the only child of the one before it.

A chain then costs no more than one sequence, where each link would take a summary and a step of the
join. But a NaN spoils its whole chunk, and must not reach a parent's outputs. So a child stays
apart if the tokens that might share a chunk with its parent could give one.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.tiles import block, ceil_div, load_float, pick, program_index
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.scan.nodes import count_equal
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_CHUNK, _COLUMNS = 64, 256
_LARGEST = 2.0**15  # Products of such inputs stay far from overflow.


def merge_chains(rows: Rows, parents: Array, tokens: Tokens) -> tuple[Rows, Array]:
    """The same number of sequences, with empty roots at the end of each row."""
    written = [x.reshape(len(x), -1) for x in (tokens.g, tokens.beta, tokens.k, tokens.v)]
    table, is_raw, programs = Output.like(parents), tokens.a_log is not None, len(parents)
    *_, merges = launch(
        _delta_rule_find_chains, rows, parents, written, is_raw, table, programs=programs, warps=8
    )
    assert rows.offsets is not None
    out = rows._replace(offsets=Output.like(rows.offsets)), table
    return launch(_delta_rule_merge_chains, rows, parents, merges, *out, programs=programs)[-2:]


def _delta_rule_find_chains(
    rows: Rows, parents: Ref, written: list[Ref], is_raw: bool, merges: Ref
) -> None:
    (number, row), own = program_index(rows.count), pl.program_id(0)
    tokens = (sequence := rows.sequence(row, number)).tokens(sequence.start, _CHUNK)

    def faults(ref: Ref) -> Array:
        size = min(pl.next_power_of_2(ref.shape[1]), _COLUMNS)
        largest = 0.0 if ref is written[0] and not is_raw else _LARGEST

        def add(i: Array, found: Array) -> Array:
            x = load_float(ref, tokens, block(i, size, ref.shape[1]))
            return found | jnp.where((x >= -_LARGEST) & (x <= largest), 0, 1)

        none = jnp.zeros((_CHUNK, size), jnp.int32)
        return jnp.max(lax.fori_loop(0, ceil_div(ref.shape[1], size), add, none))

    def is_clean() -> Array:
        found: Index = sum(map(faults, written))
        return pick(found == 0, 1, 0)

    is_link = (number > 0) & (rows.parent_of(parents, own) == own - 1)
    is_link &= count_equal(parents, own - number, rows.count, number - 1) == 1
    merges[own] = lax.cond(is_link, is_clean, lambda: jnp.int32(0))


def _delta_rule_merge_chains(
    rows: Rows, parents: Ref, merges: Ref, merged: Rows, merged_parents: Ref
) -> None:
    assert rows.offsets is not None and merged.offsets is not None
    (number, row), own = program_index(rows.count), pl.program_id(0)
    first, bounds = own - number, row * (rows.count + 1)

    def kept_among(count: Index) -> Array:
        return count_equal(merges, first, jnp.maximum(count, 0), 0)

    is_kept, before = merges[own] == 0, kept_among(number)
    place = pick(is_kept, before, kept_among(rows.count) + number - before)
    parent = kept_among(rows.parent_of(parents, own) - first + 1) - 1
    merged_parents[first + place] = pick(is_kept, parent, -1)
    merged.offsets[bounds + place] = rows.offsets[bounds + pick(is_kept, number, rows.count)]
    merged.offsets[bounds + rows.count] = rows.offsets[bounds + rows.count]
