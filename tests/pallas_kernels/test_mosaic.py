"""The Mosaic kernels lower for Hopper, with no GPU at hand. Their values need one."""

from functools import partial

import pytest

from q7x2_jax import chunk_gated_delta_rule
from tests.support import lower_for_cuda
from tests.support.rule import rule_inputs


def lower(arrays, card="NVIDIA H100", **options):
    rule = partial(chunk_gated_delta_rule, implementation="mosaic", **options)
    return lower_for_cuda(lambda arrays: rule(**arrays), arrays, card=card)


def test_one_token():
    assert lower(rule_inputs(length=1, dtype="bfloat16", state=False)).count("mosaic_gpu_v2") == 1


def test_a_long_pack_with_states_and_the_norm():
    arrays = rule_inputs(length=4200, dtype="bfloat16", offsets=[0, 5, 4200])
    assert lower(arrays, normalize_qk=True, output_final_state=True).count("mosaic_gpu_v2") == 2


@pytest.mark.parametrize(
    ("card", "dtype", "reason"),
    [
        ("NVIDIA A100", "bfloat16", "need a Hopper GPU"),
        ("NVIDIA H100", "float32", "bfloat16 heads of 128"),
    ],
)
def test_what_they_cannot_serve_raises(card, dtype, reason):
    with pytest.raises(ValueError, match=reason):
        lower(rule_inputs(dtype=dtype), card)
