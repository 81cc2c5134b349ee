"""Settings and strategies for Hypothesis.

No test depends on a clock or on an earlier run. For a longer search, `Q7X2_SEARCH=50` gives each
fifty times as many examples, and adds the cases that are slow to compile.
"""

import os

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

_SEARCH = int(os.environ.get("Q7X2_SEARCH", "1"))
SEARCHING = _SEARCH > 1


def examples(count, *, shrink=True):
    """Decorates a test that is `@given` something. Do not shrink where each example compiles."""
    chosen = settings(
        max_examples=count * _SEARCH,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate, *[Phase.shrink] * shrink],
        suppress_health_check=[HealthCheck.too_slow],
    )
    return (lambda test: pytest.mark.timeout(0)(chosen(test))) if SEARCHING else chosen


# Hypothesis first tries the smallest of everything, which would waste one of a test's few examples.
seeds = st.integers(0, 2**32 - 1).filter(bool)


def positions(length):
    """From 0 to `length`, and often at an end of the row or next to the edge of a tile."""
    edges = [x + step for x in range(0, length + 1, 16) for step in (0, 1, -1)]
    return st.one_of(
        st.sampled_from([0, length]),
        st.sampled_from([x for x in edges if 0 <= x <= length]),
        st.integers(0, length),
    )


@st.composite
def offsets(draw, rows, count, length):
    """`[rows, count + 1]` offsets, with sequences that are empty, short and long."""

    def row():
        found = [draw(positions(length))]
        for _ in range(count):
            nearby = st.sampled_from([0, 1, 2, 3, 16, 64]).map(lambda x: min(found[-1] + x, length))
            found.append(draw(positions(length) | nearby))
        return sorted(found)

    return np.array([row() for _ in range(rows)], np.int32)


@st.composite
def slots(draw, count, pool_size):
    """Slots of a pool, none of them twice, among indices that mark padding rows."""
    padding = [-1, -1, -2, -pool_size, -(2**31)]
    return np.array(draw(st.permutations([*range(pool_size), *padding]))[:count], np.int32)


def json_values(keys):
    """Anything that `json.loads` can give, with objects that have these keys."""
    numbers = st.integers(-2, 300) | st.integers() | st.floats() | st.just(10**400)
    return st.recursive(
        st.none() | st.booleans() | numbers | st.text(max_size=4) | st.sampled_from(keys),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(keys), inner, max_size=3)
        ),
        max_leaves=4,
    )


@st.composite
def damaged(draw, data, punctuation):
    """`data` with a stretch of it replaced by a few bytes, or cut short."""
    start = draw(st.integers(0, len(data)))
    patch = draw(st.binary(max_size=4) | st.text(punctuation, max_size=4).map(str.encode))
    length = draw(st.integers(0, 3) | st.integers(0, 40) | st.just(len(data)))
    return data[:start] + patch + data[start + length :]
