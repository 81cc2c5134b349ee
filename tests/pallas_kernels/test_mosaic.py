"""The Mosaic kernels lower for Hopper, with no GPU at hand. Their values need one."""

import re
from functools import partial

import jax
import pytest

from pallas_kernels.runtime.card import H100
from pallas_kernels.runtime.standalone import Operand, mosaic_module
from q7x2_jax import chunk_gated_delta_rule
from tests.support import lower_for_cuda
from tests.support.rule import TOKENS, raw_inputs, rule_inputs
from torch_bridge._direct.steps import flatten


def lower(arrays, card="NVIDIA H100", implementation="mosaic", **options):
    def both(floats):
        rule = partial(chunk_gated_delta_rule, implementation=implementation, **options)
        results, pull_back = jax.vjp(lambda floats: rule(**arrays | floats), floats)
        return results, pull_back(results)

    floats = {name: x for name, x in arrays.items() if name != "cu_seqlens"}
    return lower_for_cuda(both, floats, card=card)


def count(text):
    return len(re.findall("custom_call @mosaic_gpu_v2", text))


def test_they_are_the_default_on_hopper_alone():
    arrays = rule_inputs(length=1, heads=(1, 1), dtype="bfloat16", state=False)
    assert count(lower(arrays, implementation=None)) == 3
    assert count(lower(arrays, "NVIDIA A100", implementation=None)) == 0


def test_a_long_pack_with_states_and_the_norm():
    arrays = rule_inputs(length=4200, heads=(1, 3), dtype="float16", offsets=[0, 5, 4200])
    assert count(lower(arrays, normalize_qk=True, output_final_state=True)) >= 5


def test_a_gate_for_each_channel_in_float16():
    arrays = raw_inputs(length=70, dtype="float16", offsets=[0, 5, 70])
    assert count(lower(arrays, normalize_qk=True, output_final_state=True)) >= 5


def test_a_kernel_for_torch_is_the_same_for_every_length_and_caller():
    def module(length):
        arrays = rule_inputs(length=length, heads=(2, 4), dtype="bfloat16", state=False)
        (step,) = flatten(
            lambda q, k, v, g, beta: chunk_gated_delta_rule(q, k, v, g=g, beta=beta),
            [arrays[name] for name in TOKENS],
            H100,
        ).steps
        operands = ([Operand.of(x) for x in side] for side in (step.inputs, step.outputs))
        return mosaic_module(step.params["kernel"], *operands)

    first = module(5)
    assert first == module(700)
    assert first.shared_bytes <= H100.shared_bytes
    # q, k, v and the output, a tile of one head at a time.
    assert sorted(first.tensor_maps) == [
        (pointer, (heads, None, 128), (128, 128 * heads, 1), (1, 64, 64), 128)
        for pointer, heads in ((0, 2), (1, 2), (4, 4), (5, 4))
    ]


@pytest.mark.parametrize(
    ("card", "dtype", "reason"),
    [
        ("NVIDIA A100", "bfloat16", "need a Hopper GPU"),
        ("NVIDIA H100", "float32", "16-bit heads with K in"),
    ],
)
def test_what_they_cannot_serve_raises(card, dtype, reason):
    with pytest.raises(ValueError, match=reason):
        lower(rule_inputs(dtype=dtype), card)
