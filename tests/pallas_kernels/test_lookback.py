"""How far back the Mosaic kernels summarise. These small kernels run in the interpreter too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common.sequences import Rows
from pallas_kernels.delta_rule.common.arguments import Options, Tokens
from pallas_kernels.delta_rule.head_gate.hopper.lookback import find_lookback
from pallas_kernels.delta_rule.scan.settings import Problem, choose_settings
from pallas_kernels.delta_rule.scan.splits import SplitPoints
from pallas_kernels.runtime.card import H100

LENGTH, START, END = 3000, 5, 2900


@pytest.mark.parametrize(
    ("split", "reverse", "offsets", "wanted"),
    [
        # The split points are at 1029 and 2053. The 1025 of a later one links it to the one before.
        (1024, False, [START, END], [[1024, 64, 192, 1024], [1025, 64, 192, 1025]]),
        (1024, True, [START, END], [[847, 64, 192, 847], [1025, 64, 192, 1025]]),
        (LENGTH, False, [START, LENGTH], [[2995, 64, 192, 2995]]),
        (LENGTH, True, [START, LENGTH], [[0, 0, 0, 0]]),
    ],
)
def test_the_lookback_ends_where_a_head_has_forgotten(split, reverse, offsets, wanted):
    """The last head decays like the third, but some of its keys stretch the state."""
    g = np.tile(np.float32([0, -np.inf, -0.1, -0.1]), (LENGTH, 1))
    k, beta = np.full((LENGTH, 4, 16), 0.25, jnp.bfloat16), np.ones((LENGTH, 4), np.float32)
    k[::150, 3] = 1
    tokens = Tokens(k, k, k, g, beta)
    settings = choose_settings(tokens, Options(scale=1.0, normalize=False))

    def run(offsets, tokens):
        rows = Rows(LENGTH, 1, offsets)
        points = SplitPoints.of(
            Problem(settings, H100, rows, tokens), split, reverse=reverse, subdivide=True
        )
        return find_lookback(settings, rows, points, tokens)

    assert jax.jit(run)(np.int32(offsets), tokens).tolist() == wanted
