"""What the generic tests do not cover of RoPE and parametric attention in torch."""

import pytest
import torch

import q7x2_jax
import torch_bridge
from tests.support import assert_close
from tests.support.samples import results_and_gradients, samples
from torch_bridge._general import run as _general


def assert_padding_changes_nothing(monkeypatch, op, args, kwargs):
    found = []
    for exact in (True, False):
        monkeypatch.setattr(_general, "_runs_exact", lambda *_, exact=exact: exact)
        found.append(results_and_gradients(op, args, kwargs))
    for wanted, got in zip(*found, strict=True):
        assert_close(got, wanted, 1e-5)


@pytest.mark.parametrize("name", ["split_qkv_rmsnorm_rope", "gated_rmsnorm"])
def test_padding_a_norm_without_an_epsilon(monkeypatch, name):
    args, kwargs = samples("cpu")[name][0]
    op = getattr(torch_bridge, name)
    assert_padding_changes_nothing(monkeypatch, op, args, kwargs | {"eps": 0.0})


def test_padding_positions_that_the_batch_shares(monkeypatch):
    (qkv, cache, positions), kwargs = samples("cpu")["split_qkv_rmsnorm_rope"][0]
    op = torch_bridge.split_qkv_rmsnorm_rope
    assert_padding_changes_nothing(monkeypatch, op, (qkv, cache, positions[0]), kwargs)


def test_indices_on_a_cpu_are_checked():
    calls = samples("cpu")
    (qkv, cache, positions), kwargs = calls["split_qkv_rmsnorm_rope"][0]
    with pytest.raises(ValueError, match="positions must lie within cos_sin_cache"):
        torch_bridge.split_qkv_rmsnorm_rope(qkv, cache, positions + 30, **kwargs)
    (x, query, _), _ = calls["parametric_attention_pool"][0]
    with pytest.raises(ValueError, match="lengths must sum to at most x's rows, T=42, got 43"):
        torch_bridge.parametric_attention_pool(x, query, torch.tensor([40, 3]))


def test_the_cache_is_jaxs(device):
    cache = torch_bridge.rope_cache(70_000, 8, base=1e6, device=device)
    assert cache.device.type == device
    assert_close(cache, q7x2_jax.rope_cache(70_000, 8, base=1e6), 1e-6)
    assert torch_bridge.rope_cache(4, 8, dtype=torch.bfloat16).dtype == torch.bfloat16
    with pytest.raises(TypeError, match="dtype must be torch's float32"):
        torch_bridge.rope_cache(4, 8, dtype=torch.int32)


def test_the_layer_starts_with_a_small_query():
    torch.manual_seed(0)
    query = torch_bridge.nn.ParametricAttention(200).query
    assert -0.1 <= query.min() < -0.08 and 0.08 < query.max() <= 0.1
    with pytest.raises(ValueError, match="width must be at least 1, got 0"):
        torch_bridge.nn.ParametricAttention(0)
