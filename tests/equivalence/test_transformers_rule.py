"""The rule against transformers' own torch version, from JAX and from torch."""

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

import q7x2_jax
import torch_bridge
from tests.support import assert_close, cotangents_for, with_gradients
from tests.support.rule import rule_inputs

OPTIONS = {"output_final_state": True, "normalize_qk": True}
ARRAYS = rule_inputs(2, 150, (2, 4), (64, 32))
COTANGENTS = cotangents_for(q7x2_jax.chunk_gated_delta_rule, ARRAYS, **OPTIONS)


def theirs(q, k, v, **arguments):
    q, k = (x.repeat_interleave(2, dim=2) for x in (q, k))
    return modeling_qwen3_5.torch_chunk_gated_delta_rule(
        q, k, v, **arguments, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


def through_torch(rule, device, **options):
    tensors = {
        name: torch.tensor(x, device=device, requires_grad=True) for name, x in ARRAYS.items()
    }
    results = rule(**tensors, **options)
    torch.autograd.backward(results, [torch.tensor(np.array(x), device=device) for x in COTANGENTS])
    return results, {name: x.grad for name, x in tensors.items()}


@pytest.fixture(scope="module")
def wanted():
    return through_torch(theirs, "cpu")


def assert_same(got, wanted):
    for x, y in zip(got[0], wanted[0], strict=True):
        assert_close(x, y, 1e-4)
    for name, gradient in wanted[1].items():
        assert_close(got[1][name], gradient, 1e-3 if name in ("g", "beta") else 1e-4, name)


def test_from_jax(implementation, wanted):
    rule = q7x2_jax.chunk_gated_delta_rule
    assert_same(
        with_gradients(rule, ARRAYS, COTANGENTS, implementation=implementation, **OPTIONS), wanted
    )


def test_from_torch(implementation, device, wanted):
    rule = torch_bridge.chunk_gated_delta_rule
    assert_same(through_torch(rule, device, implementation=implementation, **OPTIONS), wanted)
