"""No Triton kernel leaves its arrays, whatever the offsets, lengths, positions and slots hold."""

import jax
import numpy as np
import pytest

import q7x2_jax
from pallas_kernels.common.tiles import Span, load, store
from pallas_kernels.runtime.launch import Output, launch
from tests.support import is_float
from tests.support.bounds import variants, watching
from tests.support.rule import rule_inputs
from tests.support.samples import LAYER_ONLY, sample_ids, samples
from torch_bridge._core.definition import Definition


@pytest.fixture(autouse=True)
def in_the_interpreter():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def faults_of(op, arrays, length, **options):
    floats = {name: x for name, x in arrays.items() if is_float(x)}
    indices = {name: np.int32(x) for name, x in arrays.items() if name not in floats}

    @jax.jit
    def both_passes(floats, indices):
        def call(floats):
            return op(**floats, **indices, **options | {"implementation": "triton"})

        if "state_indices" in indices:
            return call(floats)
        results, pull_back = jax.vjp(call, floats)
        return results, pull_back(results)

    cases = [{name: x} for name in indices for x in variants(indices[name], length)]
    with watching() as faults:
        for case in cases or [{}]:
            jax.block_until_ready(both_passes(floats, indices | case))
    return set(faults)


@pytest.mark.parametrize(
    ("name", "index"),
    [x for x in sample_ids() if x[0] not in (*LAYER_ONLY, "cu_seqlens_from_segment_ids")],
)
def test_every_op(name, index):
    op = getattr(q7x2_jax, name)
    signature = Definition(name, op, None).signature
    tensors, options = signature.split(*samples("cpu")[name][index])
    named = zip(signature.tensor_names, tensors, strict=True)
    arrays = {key: x.detach().numpy() for key, x in named if x is not None}
    assert not faults_of(op, arrays, 21, **dict(zip(signature.option_names, options, strict=True)))


def test_the_rule_in_pieces():
    arrays = rule_inputs(1, 790, (1, 1), (4, 4), offsets=[3, 3, 700])
    assert not faults_of(q7x2_jax.chunk_gated_delta_rule, arrays, 790, chunk_size=16)


def test_drafts():
    arrays = rule_inputs(1, 11, (1, 1), (16, 64), "bfloat16", offsets=[1, 1, 10])
    slots = {"state_indices": np.int32([[1] + [-1] * 9] * 2), "start_indices": np.int32([0, 1])}
    assert not faults_of(q7x2_jax.recurrent_gated_delta_rule, arrays | slots, 11)


def copy_tile(place_ref, x_ref, y_ref):
    tile = Span(0, 4, place_ref[place_ref[0]])
    store(y_ref, tile, value=load(x_ref, tile))


@pytest.mark.parametrize(("place", "faults"), [([1, 3], 0), ([1, 4], 2), ([2, 3], 1)])
def test_a_fault_is_noticed(place, faults):
    x = np.zeros(3, np.float32)
    with watching() as found:
        run = jax.jit(lambda *xs: launch(copy_tile, *xs, Output.like(x), programs=1)[-1])
        run(np.int32(place), x).block_until_ready()
    assert found == ["copy_tile"] * faults
