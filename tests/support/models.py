"""Small transformers models of every family, set up to remember.

All share their sizes, and the tests share their lengths, since each new shape costs a compilation.
"""

import contextlib
import copy
import functools

import pytest
import torch
import transformers

from tests.support import assert_close, rms

BATCH, LENGTH, VOCABULARY, HIDDEN = 2, 70, 24, 32
SIZES = {"num_k_heads": 2, "num_v_heads": 4, "head_k_dim": 16, "head_v_dim": 8}
OUTPUTS, GRADIENTS = 1e-4, 1e-3  # The bounds on a whole float32 layer's relative error.

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": SIZES["num_k_heads"],
    "linear_num_value_heads": SIZES["num_v_heads"],
    "linear_key_head_dim": SIZES["head_k_dim"],
    "linear_value_head_dim": SIZES["head_v_dim"],
    "pad_token_id": 0,
    "eos_token_id": None,
}
_QWEN = {
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}
_DENSE = {"intermediate_size": 32}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_QWEN4 = _QWEN | {
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 128,
    "indexer_compress_ratio": 4,
}
# These keep two more states in the cache of the layer that they stand before.
_NGRAMS = {
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 32,
    "split_ngram_parts": 1,
    "eos_token_id": 0,
}
_WINDOW = {
    "layer_types": ["linear_attention", "sliding_attention", "linear_attention", "full_attention"],
    "num_hidden_layers": 4,
    "sliding_window": 16,
}
_LATENT = {
    "num_key_value_heads": 2,
    "kv_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "mlp_layer_types": ["dense"] * 3,
    "linear_num_heads": 4,
    "linear_head_dim": 16,
    "bos_token_id": None,
}
_GLM = {
    "qk_rope_head_dim": 0,
    "q_lora_rank": 8,
    "index_topk": 256,
    "index_head_dim": 8,
    "index_n_heads": 2,
    "index_kpool": 1,  # In transformers 5.17, larger pools lose tokens after a hole in the mask.
    "hc_mult": 2,
    "hc_sinkhorn_iters": 2,
}
_LING = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16, "linear_head_dim": 16}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": HIDDEN,
    "num_position_embeddings": 4,
    "patch_size": 2,
}
# The prefix of each family's classes, and its options.
FAMILIES = {
    "qwen3_5": ("Qwen3_5", _QWEN | _DENSE),
    "qwen3_5_moe": ("Qwen3_5Moe", _QWEN | _EXPERTS),
    "qwen3_5_multimodal": ("Qwen3_5", _QWEN | _DENSE),
    "qwen3_next": ("Qwen3Next", _QWEN | _DENSE | _EXPERTS),
    "qwen4": ("Qwen4", _QWEN4 | _DENSE | {"output_gate_type": "sigmoid"}),
    "qwen4_moe": ("Qwen4Moe", _QWEN4 | _EXPERTS | {"output_gate_type": "sigmoid"}),
    "qwen4_exp": ("Qwen4Exp", _QWEN4 | _EXPERTS | _NGRAMS),
    "olmo_hybrid": ("OlmoHybrid", _DENSE),
    "lara_mini": ("LaraMini", _QWEN | _EXPERTS | _WINDOW),
    "kimi_linear": ("KimiLinear", _LATENT | _DENSE),
    "glm5_next_multimodal": ("Glm5Next", _LATENT | _DENSE | _GLM),
    "bailing_hybrid": ("BailingHybrid", _LATENT | _DENSE | _LING),
}


def small_model(family, device="cpu"):
    """A fresh copy of the family's model, in float32 and in evaluation mode."""
    if not hasattr(transformers, f"{FAMILIES[family][0]}Config"):
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    return copy.deepcopy(_build(family)).to(device)


@functools.cache
def _build(family):
    prefix, options = FAMILIES[family]
    config_class = getattr(transformers, f"{prefix}TextConfig", None)
    config_class = config_class or getattr(transformers, f"{prefix}Config")
    config, kind = config_class(**copy.deepcopy(_COMMON | options)), "ForCausalLM"
    if family.endswith("multimodal"):
        config = getattr(transformers, f"{prefix}Config")(text_config=config, vision_config=VISION)
        kind = "ForConditionalGeneration"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(transformers, prefix + kind)(config).eval()
        for layer in linear_layers(model):
            remember(layer)
        for name, parameter in model.named_parameters():
            if "_hc." in name:  # Between streams that are alike, gradients cancel down to noise.
                parameter.data.normal_(0, 0.5)
    return model


def linear_layers(model):
    names = "GatedDeltaNet", "DeltaAttention", "LinearAttention"
    return [x for x in model.modules() if type(x).__name__.endswith(names)]


@torch.no_grad()
def remember(layer):
    """A fresh layer forgets within a token, so that a broken cache would go unseen."""
    for name, parameter in layer.named_parameters():
        if "dt_bias" in name:
            parameter.normal_(-6, 0.3)
        elif "forget_gate.A_log" in name:
            parameter.uniform_(-0.3, 0.3)
        elif "proj" in name or "conv" in name:
            parameter *= 10
        elif "norm" in name:
            parameter.uniform_(0.5, 1.5)


def tokens(device="cpu", batch=BATCH, length=LENGTH):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(1, VOCABULARY, (batch, length), generator=generator).to(device)


def hidden(device="cpu", batch=BATCH, length=LENGTH):
    generator = torch.Generator().manual_seed(3)
    return torch.randn(batch, length, HIDDEN, generator=generator).to(device)


def left_padding(device="cpu"):
    return (torch.arange(LENGTH) >= torch.tensor([[0], [23]])).long().to(device)


def gradients(module, loss, **inputs):
    """By name, for the inputs and parameters that the loss depends on."""
    named = inputs | {name: x for name, x in module.named_parameters() if x.requires_grad}
    found = torch.autograd.grad(loss, list(named.values()), allow_unused=True)
    return {name: x for name, x in zip(named, found, strict=True) if x is not None}


def weighted_sum(x):
    """A loss in which no error cancels."""
    weights = torch.randn(x.shape, generator=torch.Generator().manual_seed(2))
    return (x * weights.to(x.device)).sum()


def assert_same_gradients(got, wanted, bound=GRADIENTS):
    assert got.keys() == wanted.keys()
    assert any(rms(x) > 0 for x in wanted.values())
    for name, gradient in wanted.items():
        assert_close(got[name], gradient, bound, name)


@contextlib.contextmanager
def without_tf32():
    """cuDNN would round the operands of transformers' float32 convolution."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


@contextlib.contextmanager
def ops_called():
    """Yields a list that fills with the name, args and kwargs of each call of a q7x2 op."""
    calls = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if getattr(function, "namespace", None) == "q7x2":
                calls.append((function.name().removeprefix("q7x2::").lstrip("_"), args, kwargs))
            return function(*args, **(kwargs or {}))

    with Watch():
        yield calls
