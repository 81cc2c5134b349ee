"""Packs a batch into a prefix tree, on the host."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from q7x2_jax._core.checks import Sizes, check_mask

_SHORTEST_STEP = 64  # Between the lengths that a tree is padded to.


class PrefixTree(NamedTuple):
    """A batch of B rows as one row of a tree, in NumPy arrays. It can be passed to `jax.jit`.

    Attributes:
        input_ids: `[1, length]`: each shared token once, and then padding.
        cu_seqlens: `[2 B + 1]` offsets of the tree's sequences. Those left over are empty.
        parents: `[2 B]`: the sequence that each continues, or −1.
        index: `[B, T]`: the place of each of the batch's tokens. For a masked one it is 0, where
            `log_probs` is 0.
    """

    input_ids: Any
    cu_seqlens: Any
    parents: Any
    index: Any


@dataclass(eq=False)
class _Node:
    """A run of tokens. Its children are found by their first token."""

    tokens: np.ndarray
    children: dict[int, "_Node"] = field(default_factory=dict)
    start: int = 0  # In the tree's row.


def pack_prefixes(
    input_ids: Array | np.ndarray, attention_mask: Array | np.ndarray | None = None
) -> PrefixTree:
    """Finds the rows' common prefixes, in time linear in the tokens.

    The row's length is rounded up by less than a quarter, or to a multiple of 64, so that batches
    share compiled programs.

    Args:
        input_ids: `[B, T]`.
        attention_mask: 1 for each real token. Padding may be anywhere.

    Example:
        >>> import numpy as np, q7x2_jax
        >>> tree = q7x2_jax.pack_prefixes(np.array([[7, 8, 1, 2], [7, 8, 3, 4]]))
        >>> tree.input_ids[0, :6].tolist(), tree.cu_seqlens.tolist(), tree.parents.tolist()
        ([7, 8, 1, 2, 3, 4], [0, 2, 4, 6, 6], [-1, 0, 0, -1])
    """
    ids, sizes = np.asarray(input_ids), Sizes()
    mask = np.ones(ids.shape, bool) if attention_mask is None else np.asarray(attention_mask)
    sizes.integers("input_ids", ids, "B T")
    sizes.match("attention_mask", mask, "B T")
    check_mask(mask, *ids.shape)
    rows, root = [row[real != 0] for row, real in zip(ids, mask, strict=True)], _Node(ids[:0])
    for row in rows:
        _insert(root, row)

    parents: list[int] = []
    offsets = [0]
    waiting = [(x, -1) for x in reversed(root.children.values())]
    while waiting:
        node, parent = waiting.pop()
        waiting += [(x, len(parents)) for x in reversed(node.children.values())]
        node.start = offsets[-1]
        parents.append(parent)
        offsets.append(node.start + len(node.tokens))

    step = max(1 << offsets[-1].bit_length() >> 3, _SHORTEST_STEP)
    packed = np.zeros((1, max(offsets[-1] + -offsets[-1] % step, step)), ids.dtype)
    index, spare = np.zeros(ids.shape, np.int32), 2 * len(ids) - len(parents)
    for places, real, row in zip(index, mask, rows, strict=True):
        places[real != 0] = _places(root, row)
    packed[0, index[mask != 0]] = ids[mask != 0]
    offsets, parents = offsets + offsets[-1:] * spare, parents + [-1] * spare
    return PrefixTree(packed, np.array(offsets, np.int32), np.array(parents, np.int32), index)


def _insert(node: _Node, row: np.ndarray) -> None:
    while len(row):
        node = node.children.setdefault(int(row[0]), _Node(row))
        shared = min(len(row), len(node.tokens))
        if (differing := np.flatnonzero(row[:shared] != node.tokens[:shared])).size:
            shared = differing[0]
            rest = _Node(node.tokens[shared:], node.children)
            node.tokens, node.children = node.tokens[:shared], {int(rest.tokens[0]): rest}
        row = row[shared:]


def _places(node: _Node, row: np.ndarray) -> np.ndarray:
    places, done = np.empty(len(row), np.int32), 0
    while done < len(row):
        node = node.children[int(row[done])]
        count = min(len(node.tokens), len(row) - done)
        places[done : done + count] = node.start + np.arange(count)
        done += count
    return places
