"""The interpreter's store writes what a GPU's masked store does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.launch import InPlace, launch
from pallas_kernels.tiles import Span, iota, store


def write_tile(place_ref, out_ref):
    rows = Span(place_ref[0], 4, place_ref[1])
    store(out_ref, rows, Span(1, 8, 4), value=10 * iota((4, 8), 0) + iota((4, 8), 1))


@jax.jit
def written(place):
    return launch(write_tile, place, InPlace(jnp.full((6, 5), -1)), programs=1)[1]


@pytest.mark.parametrize(("start", "count"), [(0, 4), (1, 2), (2, 9), (4, 2), (5, 1), (11, -5)])
def test_a_tile_that_overruns_the_array(start, count):
    wanted = np.full((6, 5), -1)
    for row in range(min(count, 4)):
        wanted[start + row, 1:] = 10 * row + np.arange(4)
    np.testing.assert_array_equal(written(np.int32([start, count])), wanted)
