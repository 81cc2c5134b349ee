"""The cuts of long sequences, from which their pieces are scanned side by side.

A run of tokens maps the state that enters it affinely, `S ↦ M S + S₀`. One kernel finds that
summary for the tokens before every cut at once: S₀ by scanning from 0, and M by scanning from the
identity with no values. `join.py` chains the summaries. The state's gradient is affine too, in the
other direction, and "before" is then meant in the order of the scan.

A cut's *reach* is how many tokens before it its state depends on. Where the decay forgets all that
came earlier, only those are scanned. A first cut starts from the sequence's own state. Neither
needs M, and a new chain starts there. A piece may be summarised in several *parts*, so that heads
with a long memory do not keep the others waiting.

Where a row goes on at another device, its *edge* is a cut too: the end of the row, or its start in
reverse. There the summary itself is the result, so M is always found.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.sequences import Rows, Sequence, flat_rows
from pallas_kernels.common.tiles import ceil_div, div, pick
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.edges import Edges
from pallas_kernels.delta_rule.common.settings import Settings, choose_parts
from pallas_kernels.runtime.launch import Index, Output, Ref


class Cuts(NamedTuple):
    """A launch argument. Each stretch of `piece` tokens but a row's first may hold one cut."""

    reverse: bool
    piece: Index
    in_row: Index
    total: Index
    parts: Index
    part: Index  # Tokens.
    has_parts: bool
    at_edge: bool

    @classmethod
    def of(cls, rows: Rows, piece: int, values: Array, *, reverse: bool, in_parts: bool) -> "Cuts":
        """The cuts of flat values. If a piece is a whole row, they are the edges."""
        batch, in_row = len(values) // rows.length, max(ceil_div(rows.length, piece) - 1, 1)
        parts = choose_parts(piece, in_row, batch * values.shape[1]) if in_parts else 1
        part, at_edge = ceil_div(piece, parts * 64) * 64, piece == rows.length
        return cls(reverse, piece, in_row, batch * in_row, parts, part, parts > 1, at_edge)

    def visit(
        self,
        rows: Rows,
        index: Index,
        visit: Callable[[Sequence, Index], Any],
        otherwise: Any = None,
    ) -> Any:
        """Calls `visit(sequence, position)` for the cut with this index, if there is one."""
        if self.at_edge:
            cut = (index + (not self.reverse)) * rows.length
            token, (first, last) = cut - (not self.reverse), rows.extent(index)
            return lax.cond(
                (first <= token) & (token < last),
                lambda: visit(rows.sequence_at(index, token), cut),
                lambda: otherwise,
            )
        row = div(index, self.in_row)
        stretch = self._in_scan_order(index - row * self.in_row) + 1
        return rows.with_cut(row, stretch, self.piece, visit, otherwise)

    def index_at(self, rows: Rows, row: Index, position: Index) -> Index:
        """A cut's index. Those of a sequence follow each other in the order of the scan."""
        number = div(position - row * rows.length, self.piece) - 1
        return row * self.in_row + self._in_scan_order(number)

    def before(self, sequence: Sequence, cut: Index) -> tuple[Index, Array]:
        """The tokens of the piece before a cut, and whether it is the sequence's first."""
        tokens = sequence.end - cut if self.reverse else cut - sequence.start
        return jnp.minimum(tokens, self.piece), tokens <= self.piece

    def full_reach(self, sequence: Sequence, cut: Index) -> Index:
        """The reach if nothing is forgotten. Past the piece, it links to the cut before."""
        tokens, is_first = self.before(sequence, cut)
        return pick(is_first, tokens, self.piece + 1)

    def links(self, reach: Index, distance: Index) -> Array:
        """Whether the part that lies `distance` parts from its cut needs the state before it."""
        if self.at_edge:
            return reach > distance * self.part
        return reach > jnp.minimum((distance + 1) * self.part, self.piece)

    def _in_scan_order(self, number: Index) -> Index:
        return self.in_row - 1 - number if self.reverse else number


class Summaries(NamedTuple):
    """A launch argument. Parts are numbered `cut · parts + step`, in the order of the scan."""

    states: Ref  # S₀ᵀ of the part next to each cut, and after the join Sᵀ: [cuts, Hv, V, K]
    others: Ref | None  # S₀ᵀ of the other parts: [parts, Hv, V, K]
    transitions: Ref  # Mᵀ: [parts, Hv, K, K]

    @classmethod
    def outputs(cls, settings: Settings, cuts: Cuts, edges: Edges) -> "Summaries":
        """With a pool, `states` has as many rows again for the sequences' first states."""

        def output(rows: int, size: int) -> Output:
            return Output((rows, settings.value_heads, size, settings.key_size), jnp.float32)

        parts = cuts.total * cuts.parts
        return cls(
            output(cuts.total * (1 + edges.stored.in_place), settings.value_size),
            output(parts, settings.value_size) if cuts.has_parts else None,
            output(parts, settings.key_size),
        )


class Starts(NamedTuple):
    """A launch argument: the transposed states that the pieces of long sequences start from."""

    cuts: Cuts
    states: Ref
    has_firsts: bool

    def place(self, rows: Rows, row: Index, start: Index, end: Index, opens: Array) -> Index:
        """The row of `states` for the piece `[start, end)`."""
        cuts = self.cuts
        entered = cuts.index_at(rows, row, end if cuts.reverse else start)
        if not self.has_firsts:
            return pick(opens, 0, entered)
        return pick(opens, cuts.total + jnp.maximum(cuts.index_at(rows, row, end), 0), entered)

    def holds(self, opens: Array, closes: Array) -> Array:
        """Whether a piece's state is here, and not among the caller's."""
        return ~(opens & closes) if self.has_firsts else ~opens


def summarize_rows(summarize: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    """S₀ and M at each row's edge. `summarize` takes the rows, flat tokens and the options."""
    tokens, offsets = Tokens(*arrays[:-1]), arrays[-1]
    rows = flat_rows(tokens.v.shape[1], offsets)
    return summarize(rows, tokens.flat(), lower_bound=None, **options)
