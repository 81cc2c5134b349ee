"""Splits long sequences, so that several programs scan one in parallel.

A run of tokens maps the state that enters it affinely, `S ↦ M S + S₀`. One kernel finds that
*summary* for the tokens before every split point at once: S₀ by scanning from 0, and M by scanning
from the identity with no values. `join.py` chains the summaries. The state's gradient is affine
too, in the other direction, and "before" is then meant in the order of the scan.

A split point's *lookback* is how many tokens before it its state depends on. Where the decay
forgets all that came earlier, only those are scanned. A sequence's first split starts from its own
state. Neither needs M, and a new chain starts there. A split may be summarised in several
*subsplits*, so that heads with a long memory do not keep the others waiting.

Under context parallelism the end of a device's shard is a split point too, or its start in reverse.
There the summary itself is the result, so M is always found. In a prefix tree, each node is a split
and has a split point at its end; see `nodes.py`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.sequences import Rows, SegmentVisitor, Sequence
from pallas_kernels.common.tiles import ceil_div, div, pick
from pallas_kernels.delta_rule.common.states import StateIO
from pallas_kernels.delta_rule.scan.nodes import Need
from pallas_kernels.delta_rule.scan.schedule import choose_subsplits
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.runtime.launch import Index, Output, Ref


class SplitPoints(NamedTuple):
    """A launch argument. Each `split_size` tokens but a row's first may hold one split point."""

    reverse: bool
    split_size: Index
    in_row: Index
    total: Index
    subsplits: Index
    subsplit_size: Index  # Tokens.
    has_subsplits: bool
    at_shard_end: bool
    needs: Ref | None = None  # In a tree, each node's `Need`.

    @classmethod
    def of(cls, problem: Problem, split: int, *, reverse: bool, subdivide: bool) -> "SplitPoints":
        """Split points of the flattened batch. If a split is a whole row, the shards' ends."""
        rows, batch, heads = problem.rows, problem.batch, problem.settings.value_heads
        if (nodes := problem.nodes) is not None:
            needs, size, count = nodes.reverse if reverse else nodes.forward, nodes.size, rows.count
            return cls(reverse, size, count, batch * count, 1, size, False, False, needs)
        in_row = max(ceil_div(rows.length, split) - 1, 1)
        subsplits = choose_subsplits(split, in_row, batch * heads) if subdivide else 1
        subsplit, at_shard_end = ceil_div(split, subsplits * 64) * 64, split == rows.length
        return cls(
            reverse, split, in_row, batch * in_row, subsplits, subsplit, subsplits > 1, at_shard_end
        )

    def visit(self, rows: Rows, index: Index, visit: SegmentVisitor, otherwise: Any = None) -> Any:
        """Calls `visit(sequence, position)` for this split point, if there is one."""
        if self.needs is not None:
            row = rows.row_of(index)
            node = rows.sequence(row, index - row * rows.count)
            return lax.cond(
                (self.needs[index] != Need.NOTHING.value) & (node.start < node.end),
                lambda: visit(node, node.start if self.reverse else node.end),
                lambda: otherwise,
            )
        if self.at_shard_end:
            point = (index + (not self.reverse)) * rows.length
            token, (first, last) = point - (not self.reverse), rows.extent(index)
            return lax.cond(
                (first <= token) & (token < last),
                lambda: visit(rows.sequence_at(index, token), point),
                lambda: otherwise,
            )
        row = div(index, self.in_row)
        partition = self._in_scan_order(index - row * self.in_row) + 1
        return rows.visit_boundary(row, partition, self.split_size, visit, otherwise)

    def at(self, rows: Rows, index: Index) -> "SplitPoints":
        """For the kernel that summarises one point: in a tree, its split is as long as its node."""
        return self if self.needs is None else self._replace(split_size=rows.length_of(index))

    def index_at(self, rows: Rows, row: Index, position: Index) -> Index:
        """A split point's index. Those of a sequence follow each other in the order of the scan."""
        number = div(position - row * rows.length, self.split_size) - 1
        return row * self.in_row + self._in_scan_order(number)

    def before(self, sequence: Sequence, point: Index) -> tuple[Index, Array]:
        """The tokens of the split before a split point, and whether it is the sequence's first."""
        tokens = sequence.end - point if self.reverse else point - sequence.start
        return jnp.minimum(tokens, self.split_size), tokens <= self.split_size

    def full_lookback(self, sequence: Sequence, point: Index) -> Index:
        """The lookback if nothing is forgotten. Past its split, it links to the one before."""
        tokens, is_first = self.before(sequence, point)
        if self.needs is not None:
            return tokens + pick(self.needs[sequence.number] == Need.BOTH.value, 1, 0)
        return pick(is_first, tokens, self.split_size + 1)

    def links(self, lookback: Index, distance: Index) -> Array:
        """Whether the subsplit at this distance from its split point needs the state before it."""
        if self.at_shard_end:
            return lookback > distance * self.subsplit_size
        return lookback > jnp.minimum((distance + 1) * self.subsplit_size, self.split_size)

    def _in_scan_order(self, number: Index) -> Index:
        return self.in_row - 1 - number if self.reverse else number


class Summaries(NamedTuple):
    """A launch argument. Subsplits are numbered `point · subsplits + step`, in scan order."""

    points: SplitPoints
    lookback: Ref  # 0 where there is no split point: [points, Hv]
    states: Ref  # S₀ᵀ of each point's last subsplit, and after the join Sᵀ: [points, Hv, V, K]
    others: Ref | None  # S₀ᵀ of the other subsplits: [subsplits, Hv, V, K]
    transitions: Ref  # Mᵀ: [subsplits, Hv, K, K]

    @classmethod
    def outputs(cls, settings: Settings, points: SplitPoints, state_io: StateIO) -> "Summaries":
        """With a pool, `states` has as many rows again for the sequences' first states."""

        def output(rows: int, size: int) -> Output:
            return Output((rows, settings.value_heads, size, settings.key_size), jnp.float32)

        subsplits = points.total * points.subsplits
        return cls(
            points,
            Output((points.total, settings.value_heads), jnp.int32),
            output(points.total * (1 + state_io.buffers.in_place), settings.value_size),
            output(subsplits, settings.value_size) if points.has_subsplits else None,
            output(subsplits, settings.key_size),
        )


class Starts(NamedTuple):
    """A launch argument: the transposed states that the splits of long sequences start from."""

    points: SplitPoints
    states: Ref
    has_firsts: bool

    def place(self, rows: Rows, row: Index, start: Index, end: Index, opens: Array) -> Index:
        """The row of `states` for the split `[start, end)`."""
        points = self.points
        entered = points.index_at(rows, row, end if points.reverse else start)
        if not self.has_firsts:
            return pick(opens, 0, entered)
        return pick(opens, points.total + jnp.maximum(points.index_at(rows, row, end), 0), entered)

    def holds(self, opens: Array, closes: Array) -> Array:
        """Whether a split's state is here, and not among the caller's."""
        return ~(opens & closes) if self.has_firsts else ~opens
