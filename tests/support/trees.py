"""Prefix trees, and what their paths give when each runs in a row of its own."""

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from tests.support.strategies import offsets

LENGTH, COUNT = 600, 204


def padded(lengths, parents, start=0):
    """One row's offsets and parents, with empty roots up to `COUNT`."""
    spare = COUNT - len(lengths)
    return start + np.cumsum([0, *lengths, *[0] * spare]), [*parents, *[-1] * spare]


def batch_of(*rows):
    cu_seqlens, parents = (np.array(x, np.int32) for x in zip(*rows, strict=True))
    return {"cu_seqlens": cu_seqlens, "parents": parents}


TREES = {
    "a chain 200 deep, and 64 children": batch_of(
        padded([1, 2, 5, 0] * 50, range(-1, 199), start=7),
        padded([340] + [1, 7] * 32, [-1] + [0] * 64),
    ),
    "empty and short parents, several roots, no depth-first order": batch_of(
        padded([0, 70, 0, 1, 0, 2, 130, 64, 333], [-1, -1, 0, 1, 3, 4, 2, 5, 4]),
        padded([0, 1, 1, 100, 0, 90, 5], [-1, 0, 1, 2, 2, -1, 1], start=330),
    ),
}


@st.composite
def trees(draw, rows, count, length):
    def parent(n):
        return draw(st.sampled_from([n - 1, n - 1, -1]) | st.integers(-1, n - 1))

    parents = np.array([[parent(n) for n in range(count)] for _ in range(rows)], np.int32)
    return {"cu_seqlens": draw(offsets(rows, count, length)), "parents": parents}


def paths_of(cu_seqlens, parents):
    """For each sequence of all rows: its row, its root's number, and the places on its path."""
    found = []
    for row, (bounds, above) in enumerate(zip(cu_seqlens, parents, strict=True)):
        first = len(found)
        for n, parent in enumerate(above):
            _, root, before = (row, first + n, []) if parent < 0 else found[first + parent]
            found.append((row, root, [*before, *range(bounds[n], bounds[n + 1])]))
    return found


def path_by_path(op, tree, shape):
    """`op` for that tree, as a function that gives each path a row and takes no `parents`."""
    paths, lengths = paths_of(**tree), np.diff(tree["cu_seqlens"]).ravel()
    rows, roots, ends = np.array([(row, root, len(x)) for row, root, x in paths]).T
    places, owners = np.zeros((len(paths), ends.max() + 1), int), np.zeros((2, *shape), int) - 1
    for n, (row, _, path) in enumerate(paths):
        places[n, : len(path)] = path
        for step in range(len(path) - lengths[n], len(path)):
            owners[:, row, path[step]] = n, step

    def run(initial_state=None, **arguments):
        for name, x in arguments.items():
            if getattr(x, "shape", ())[:2] == shape:
                arguments[name] = x[rows[:, None], places]
        state = None if initial_state is None else initial_state[roots]
        bounds = np.stack([0 * ends, ends], axis=1)
        out, final = op(**arguments, initial_state=state, cu_seqlens=bounds)
        is_real = np.expand_dims(owners[0] >= 0, [*range(2, out.ndim)])
        return jnp.where(is_real, out[owners[0], owners[1]], 0), final

    return run
