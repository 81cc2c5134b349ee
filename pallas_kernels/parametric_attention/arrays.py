"""What the kernels hand to each other."""

from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels.common.row_tiles import whole_row
from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.tiles import Span
from pallas_kernels.runtime.launch import Index, Ref


class AttentionInputs(NamedTuple):
    x: Ref
    keys: Ref | None
    query: Ref
    dy: Ref | None

    @property
    def key_columns(self) -> Span:
        return whole_row((self.x if self.keys is None else self.keys).shape[1])


class Sums(NamedTuple):
    """The running softmax of a sequence. At its end, `values` is divided by `total`."""

    peak: Ref
    total: Ref
    values: Ref


class RowTerms(NamedTuple):
    """What is kept of each row that is not padding: s and a."""

    logits: Ref
    dots: Ref


class Results(NamedTuple):
    """The per-row results: y or dx, the keys' gradient, and partial sums of the query's."""

    rows: Ref
    d_keys: Ref
    d_query: Ref


class Partitions(NamedTuple):
    """Each program takes `size` rows, whatever sequences they belong to."""

    size: Index
    number: Index  # For each batch element.

    def extent(self, rows: Rows, element: Index, partition: Index) -> tuple[Index, Index]:
        """The rows of a partition that are not padding."""
        first, last = rows.extent(element)
        low = first + partition * self.size
        return low, jnp.minimum(low + self.size, last)


class Crossings(NamedTuple):
    """For each partition, entries for the sequence that enters it and for the one that leaves."""

    heads: Ref
    tails: Ref


class Summary(NamedTuple):
    """What `summarize` returns. Padding and the sequences in `owners` are still to be written."""

    partitions: Partitions
    sums: Sums
    terms: RowTerms | None
    owners: Crossings  # The sequences' numbers within their batch element, or −1.
    results: Results | None
