"""Traced values without a meaning give NaN in their rows, and leave the other rows right."""

from functools import partial

import jax
import numpy as np
import pytest

import q7x2_jax
from tests.support import cotangents_for, with_gradients
from tests.support.meshes import make_mesh
from tests.support.refusals import assert_refused, cases

CASES = cases()


def traced(function, **options):
    run = jax.jit(lambda arrays: function(**arrays, **options))
    return lambda arrays: jax.tree.leaves(run(arrays))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "form", ["reference", "xla", "triton", pytest.param(None, marks=pytest.mark.gpu)]
)
def test_results(name, form):
    case = CASES[name]
    if form == "reference":
        function = getattr(q7x2_jax.reference, case.op)
    else:
        function = partial(getattr(q7x2_jax, case.op), implementation=form)
    assert_refused(case, traced(function, **case.options))


@pytest.mark.parametrize("name", ["chunked rule", "convolution", "mask"])
def test_the_tokens_gradients(name, implementation):
    case = CASES[name]
    op, first = getattr(q7x2_jax, case.op), next(iter(case.arrays))
    cotangents = cotangents_for(op, case.arrays, **case.options)
    options = case.options | {"implementation": implementation}
    assert_refused(
        case, lambda arrays: [with_gradients(op, arrays, cotangents, **options)[1][first]]
    )


@pytest.mark.parametrize("name", ["chunked rule", "convolution"])
def test_rows_that_are_cut_along_time(name):
    case, cut = CASES[name], jax.P(None, "time")
    whole = "weight", "initial_state", "cu_seqlens"
    specs = {key: jax.P() if key in whole else cut for key in case.arrays}
    op = partial(getattr(q7x2_jax.parallel, case.op), axis_name="time", **case.options)
    with jax.set_mesh(make_mesh(time=2)):
        run = jax.shard_map(lambda x: op(**x), in_specs=(specs,), out_specs=(cut, jax.P()))
        assert_refused(case, jax.jit(run))


def test_a_slot_that_is_named_twice_raises_where_it_can():
    arrays = CASES["rule in a pool"].arrays | {"state_indices": np.int32([1, 5, 2, -1, 2])}
    with pytest.raises(ValueError, match="slot 2"):
        q7x2_jax.recurrent_gated_delta_rule(**arrays)
