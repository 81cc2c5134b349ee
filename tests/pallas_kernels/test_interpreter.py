"""Masked loads and stores do the same in the interpreter as on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common.tiles import Span, iota, load, store, sync_threads
from pallas_kernels.runtime.launch import InPlace, Output, launch

ARRAY = np.arange(1, 31, dtype=np.int32).reshape(6, 5)


def swap_tile(place_ref, array_ref, old_ref):
    tile = Span(place_ref[0], 4, place_ref[1]), Span(1, 8, 4)
    store(old_ref, Span(0, 4), Span(0, 8), value=load(array_ref, *tile))
    sync_threads()
    store(array_ref, *tile, value=-10 * iota((4, 8), 0) - iota((4, 8), 1))


@jax.jit
def swap(place):
    outputs = InPlace(jnp.array(ARRAY)), Output((4, 8), jnp.int32)
    return launch(swap_tile, place, *outputs, programs=1)[1:]


@pytest.mark.parametrize(("start", "count"), [(0, 4), (1, 2), (2, 9), (4, 2), (5, 1), (11, -5)])
def test_a_tile_that_overruns_the_array(start, count):
    array, old = ARRAY.copy(), np.zeros((4, 8))
    for row in range(min(count, 4)):
        old[row, :4], array[start + row, 1:] = ARRAY[start + row, 1:], -10 * row - np.arange(4)
    jax.tree.map(np.testing.assert_array_equal, swap(np.int32([start, count])), (array, old))
