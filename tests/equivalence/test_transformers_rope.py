"""The RoPE op against the q, k and v that transformers' attention layers hand to attention."""

import importlib

import numpy as np
import pytest
import torch
import transformers

import q7x2_jax
import torch_bridge
from tests.support import assert_close, with_gradients

HEADS, SIZE, BASE = {"num_q_heads": 4, "num_kv_heads": 2}, 32, 5000.0
POSITIONS = torch.stack([torch.arange(20), torch.arange(20) * 3 + 100])
# The prefixes of its attention class and of its other classes, its rotary size, and our options.
MODELS = {
    "qwen3": ("Qwen3", "Qwen3", 32, {}),
    "llama": ("Llama", "Llama", 32, {}),
    "qwen3_5": ("Qwen3_5", "Qwen3_5Text", 16, {"weight_offset": 1.0}),
    "glm4": ("Glm4", "Glm4", 16, {"interleaved": True}),
}


def their_layer(monkeypatch, family, positions):
    """The op's arrays, the layer's cosines and sines, its q, k and v, and their gradients."""
    attention, prefix, rotary_dim, _ = MODELS[family]
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    rope = {"rope_type": "default", "rope_theta": BASE, "partial_rotary_factor": rotary_dim / SIZE}
    config = getattr(transformers, f"{prefix}Config")(
        hidden_size=48,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=SIZE,
        rms_norm_eps=1e-6,
        rope_parameters=rope | ({"mrope_section": [3, 3, 2]} if family == "qwen3_5" else {}),
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    layer = getattr(module, f"{attention}Attention")(config, 0)
    weights = {
        f"{name}_weight": torch.nn.init.normal_(getattr(layer, f"{name}_norm").weight)
        for name in "qk"
        if hasattr(layer, f"{name}_norm")
    }
    projections, results = {}, []
    for name in "qkv":
        getattr(layer, f"{name}_proj").register_forward_hook(
            lambda _, __, out, name=name: projections.update({name: out})
        )

    def attend(_, q, k, v, *args, **kwargs):
        results.extend(x.transpose(1, 2).flatten(2) for x in (q, k, v))
        return q.transpose(1, 2), None

    def joined(q, k, v):  # Qwen3.5 has an output gate after each head of q.
        return torch.cat([q.unflatten(2, (4, -1))[..., :SIZE].flatten(2), k, v], dim=2)

    monkeypatch.setattr(module, "eager_attention_forward", attend)
    hidden = torch.randn(2, 20, 48)
    angles = getattr(module, f"{prefix}RotaryEmbedding")(config)(hidden, positions)
    layer(hidden, position_embeddings=angles, attention_mask=None)
    cotangents = [torch.randn_like(x) for x in results]
    inputs = [*(projections[name] for name in "qkv"), *weights.values()]
    found = torch.autograd.grad(results, inputs, cotangents)
    gradients = {"qkv": joined(*found[:3])} | dict(zip(weights, found[3:], strict=True))
    return {"qkv": joined(**projections)} | weights, angles, results, cotangents, gradients


def assert_same(got, wanted):
    for result, right in zip(got[0], wanted[0], strict=True):
        assert_close(result, right, 1e-5)
    for name, right in wanted[1].items():
        assert_close(got[1][name], right, 1e-4, name)


def from_jax(tensors, cotangents, **options):
    arrays = {name: x.detach().numpy() if torch.is_tensor(x) else x for name, x in tensors.items()}
    op, cotangents = q7x2_jax.split_qkv_rmsnorm_rope, [x.numpy() for x in cotangents]
    return with_gradients(op, arrays, cotangents, **HEADS, **options)


def text_positions(family):
    return POSITIONS.expand(3, -1, -1) if family == "qwen3_5" else POSITIONS


@pytest.mark.parametrize("family", MODELS)
def test_from_jax(monkeypatch, family, implementation):
    *_, rotary_dim, options = MODELS[family]
    tensors, _, results, cotangents, gradients = their_layer(
        monkeypatch, family, text_positions(family)
    )
    cache = q7x2_jax.rope_cache(200, rotary_dim, base=BASE)
    tensors |= {"cos_sin_cache": cache, "positions": POSITIONS}
    got = from_jax(tensors, cotangents, implementation=implementation, **options)
    assert_same(got, (results, gradients))


@pytest.mark.parametrize("family", MODELS)
def test_from_torch(monkeypatch, family, device):
    *_, rotary_dim, options = MODELS[family]
    tensors, _, results, cotangents, gradients = their_layer(
        monkeypatch, family, text_positions(family)
    )
    tensors = {name: x.detach().to(device).requires_grad_() for name, x in tensors.items()}
    got = torch_bridge.split_qkv_rmsnorm_rope(
        cos_sin_cache=torch_bridge.rope_cache(200, rotary_dim, base=BASE, device=device),
        positions=POSITIONS.to(device),
        **tensors | HEADS | options,
    )
    torch.autograd.backward(got, [x.to(device) for x in cotangents])
    assert_same((got, {name: x.grad for name, x in tensors.items()}), (results, gradients))


def test_qwen3_5_with_image_positions(monkeypatch, implementation):
    """Text, an image of 3 × 4 patches, and text again: a cache row for each token."""
    patches = torch.arange(12)
    image = 4 + torch.stack([0 * patches, patches // 4, patches % 4])
    text = torch.arange(4).expand(3, -1)
    row = torch.cat([text, image, 8 + text], dim=1)
    positions = torch.stack([row, row + 7], dim=1)
    tensors, angles, results, cotangents, gradients = their_layer(monkeypatch, "qwen3_5", positions)
    cache = torch.cat([x[..., :8] for x in angles], dim=-1).flatten(0, 1)
    tensors |= {"cos_sin_cache": cache, "positions": np.arange(40).reshape(2, 20)}
    got = from_jax(tensors, cotangents, implementation=implementation, weight_offset=1.0)
    assert_same(got, (results, gradients))
