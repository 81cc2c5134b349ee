"""Cuts a prefix tree's sequences into *nodes* of a bounded length, which make a tree again.

The cuts lie at the multiples of one size in a row, so every partition of that size holds whole
nodes. `tree.py` finds the state that each starts from, and the scans take them as packed sequences.

A row of N sequences with C cuts has N + C nodes, some of them empty. Sequence n's first one is
number `n + offsets[n] // size`, which takes no prefix sum.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.tiles import Span, ceil_div, div, iota, load, pick, program_index, store
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_SEARCHED = 512  # Sequences that are read at a time.


class Need(enum.IntEnum):
    """What a scan in one direction needs of a node's summary `S ↦ M S + S₀`."""

    NOTHING = 0  # The state that leaves the node goes nowhere.
    OWN_STATE = 1  # S₀, since the node starts from 0.
    BOTH = 2


class Nodes(NamedTuple):
    """A launch argument: an entry for each node. Nodes and sequences are numbered over all rows."""

    size: Index
    parents: Ref  # −1 for a root.
    opens: Ref  # The sequence whose first node it is, or −1.
    closes: Ref  # Likewise for the last.
    forward: Ref  # A `Need`.
    reverse: Ref


def cut_tree(
    rows: Rows, parents: Array, size: int, *, has_initial: bool, has_final: bool
) -> tuple[Rows, Nodes]:
    """The rows with the nodes as their sequences, and the nodes. The flags are about the states."""
    batch, count = len(parents) // rows.count, rows.count + ceil_div(rows.length, size) - 1
    table, bounds = Output((batch * count,), jnp.int32), batch * (count + 1)
    out = Rows(rows.length, count, Output((bounds,), jnp.int32)), Nodes(size, *[table] * 5)
    given = rows, parents, has_initial, has_final
    *_, rows, nodes = launch(_delta_rule_nodes, *given, *out, programs=bounds)
    return rows, nodes


def _delta_rule_nodes(
    rows: Rows, parents: Ref, has_initial: bool, has_final: bool, cut: Rows, out: Nodes
) -> None:
    """A program writes the offset at which a node starts, and its entries."""
    node, row = program_index(cut.count + 1)
    origin, sequences = row * rows.length, row * rows.count

    def node_at(number: Index, tokens: Index) -> Index:
        return number + jnp.minimum(div(tokens - origin, out.size), cut.count - rows.count)

    def first_node(number: Index) -> Index:
        return node_at(number, rows.offset(row, jnp.clip(number, 0, rows.count)))

    def last_node(number: Index) -> Index:
        _, start, end = rows.sequence(row, jnp.clip(number, 0, rows.count - 1))
        return node_at(number, jnp.maximum(end - 1, start))

    def has_begun(span: Span) -> Array:
        return first_node(span.start + iota((_SEARCHED,), 0)) <= node

    number = _count(has_begun, rows.count + 1) - 1  # −1 before the first sequence, N after all.
    own, last = jnp.clip(number, 0, rows.count - 1), last_node(number)
    is_real, opens, closes = (
        (own == number) & (node <= last),
        first_node(number) == node,
        node == last,
    )
    at_cut = jnp.clip(origin + (node - number) * out.size, *rows.extent(row))
    start = pick(opens & (number >= 0), rows.offset(row, jnp.maximum(number, 0)), at_cut) - origin
    store(cut.offsets, row * (cut.count + 1) + node, value=pick(rows.is_refused(row), -1, start))

    above = rows.parent_of(parents, sequences + own)
    parent = pick(opens, last_node(above - sequences), node - 1)
    has_parent = is_real & (~opens | (above >= 0))
    has_children = is_real & (~closes | (count_equal(parents, sequences, rows.count, number) > 0))
    is_entered = has_parent | (is_real & has_initial)
    is_left = has_children | (is_real & has_final)

    def write(ref: Ref, value: Index) -> None:
        store(ref, row * cut.count + node, value=value, where=node < cut.count)

    def need(is_used: Array, has_start: Array) -> Array:
        return pick(is_used, pick(has_start, Need.BOTH, Need.OWN_STATE), Need.NOTHING)

    write(out.parents, pick(has_parent, row * cut.count + parent, -1))
    write(out.opens, pick(is_real & opens, sequences + own, -1))
    write(out.closes, pick(is_real & closes, sequences + own, -1))
    write(out.forward, need(is_left, is_entered))
    write(out.reverse, need(is_entered, is_left))


def count_equal(table: Ref, first: Index, size: Index, value: Index) -> Array:
    """How many of a table's `size` entries from `first` on have this value."""
    return _count(lambda span: load(table, span._replace(start=first + span.start)) == value, size)


def _count(test: Callable[[Span], Array], total: Index) -> Array:
    def add(i: Array, found: Array) -> Array:
        span = Span(i * _SEARCHED, _SEARCHED, total - i * _SEARCHED)
        return found + jnp.sum((span.exists() & test(span)).astype(jnp.int32), dtype=jnp.int32)

    return lax.fori_loop(0, ceil_div(total, _SEARCHED), add, jnp.int32(0))
