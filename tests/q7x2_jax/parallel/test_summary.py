"""The summary of a long row's edge, on one device, against the rule's definition."""

from functools import partial

import jax
import numpy as np
import pytest

from pallas_kernels.delta_rule.common.arguments import Arguments, Tokens
from q7x2_jax import reference
from q7x2_jax._ops.delta_rule.summary import summarize_shard
from tests.support import assert_close, exact_with_gradients, normal, tolerance
from tests.support.rule import TOKENS, channel_inputs, rule_inputs, skip_unless_served, with_mosaic

LENGTH = 2100
OFFSETS = [[0, LENGTH, LENGTH], [0, 701, LENGTH], [5, 9, LENGTH - 1]]  # The last has no edges.


@with_mosaic
@pytest.mark.parametrize(
    ("make_inputs", "sizes"),
    [
        (rule_inputs, (32, 48)),
        pytest.param(rule_inputs, (96, 192), marks=pytest.mark.hopper),
        pytest.param(channel_inputs, (128, 128), marks=pytest.mark.hopper),
    ],
)
def test_it_maps_a_state_and_its_gradient(implementation, make_inputs, sizes):
    arrays, rng = (
        make_inputs(3, LENGTH, (1, 2), sizes, "bfloat16", offsets=OFFSETS),
        np.random.default_rng(2),
    )
    skip_unless_served(arrays, implementation)
    arrays["g"][:, :, 0] /= 1000  # One head remembers the whole row, and the other forgets.
    arrays["beta"] /= 50
    d_out, d_final = normal(rng, *arrays["v"].shape, dtype="bfloat16"), normal(rng, 6, 2, *sizes)
    (_, final), gradients = exact_with_gradients(
        reference.chunk_gated_delta_rule, arrays, [d_out, d_final], output_final_state=True
    )
    options = {"scale": sizes[0] ** -0.5, "normalize": False, "chunk": 64}
    for reverse, values, given, wanted, sequences in (
        (False, arrays["v"], arrays["initial_state"], final, [0, 3]),
        (True, d_out, d_final, gradients["initial_state"], [0, 2]),
    ):
        run = partial(summarize_shard, implementation=implementation, reverse=reverse, **options)
        tokens = Tokens(**{name: arrays[name] for name in TOKENS})._replace(v=values)
        call = Arguments(tokens, offsets=arrays["cu_seqlens"])
        state, transition = map(np.asarray, jax.jit(run)(call))
        found = transition[:2] @ given[sequences] + state[:2]
        for head in range(2):
            bound = tolerance("bfloat16").outputs
            assert_close(found[:, head], wanted[sequences, head], bound, f"{reverse=}, {head=}")
        assert not state[2].any() and (transition[2] == np.eye(sizes[0])).all()
