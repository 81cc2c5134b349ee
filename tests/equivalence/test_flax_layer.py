"""The Flax layer against transformers' layer of each family."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.numpy import load_file

from q7x2_jax.nn import GatedDeltaNet
from tests.support import assert_close, normal

# No two sizes are alike, so that a mix-up of axes cannot pass. The epsilon is large enough to show.
SIZES = {
    "hidden_size": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-3,
}
MODELS = [
    ("qwen3_next", {}),
    ("qwen3_5_text", {}),
    ("qwen3_5", {}),
    ("qwen3_5_moe_text", {}),
    ("qwen3_5_moe", {}),
    ("qwen4_text", {}),
    ("qwen4", {"output_gate_type": "sigmoid"}),
    ("qwen4_moe_text", {"output_gate_type": "sigmoid"}),
    ("qwen4_moe", {"output_gate_type": "silu"}),
    ("qwen4_exp_text", {}),
    ("qwen4_exp", {"output_gate_type": "sigmoid"}),
    ("olmo_hybrid", {}),
    ("lara_mini", {}),
]
X, COTANGENT = normal(np.random.default_rng(0), 2, 2, 75, 40)


@pytest.fixture(autouse=True)
def float32_matmuls():
    with jax.default_matmul_precision("float32"):
        yield


def their_layer(model_type, **settings):
    """A model's config as a dict, and a layer of it that remembers for many tokens."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    config_class, settings = transformers.CONFIG_MAPPING[model_type], SIZES | settings
    multimodal = "text_config" in config_class.sub_configs
    config = config_class(text_config=settings) if multimodal else config_class(**settings)
    module = importlib.import_module(config_class.__module__.replace("configuration_", "modeling_"))
    (layer_class,) = (x for name, x in vars(module).items() if name.endswith("GatedDeltaNet"))
    layer = layer_class(config.get_text_config(), 0)

    torch.manual_seed(0)
    for name, parameter in layer.named_parameters():
        mean = -6.0 if name == "dt_bias" else 1.0 if "norm" in name or name == "A_log" else 0.0
        torch.nn.init.normal_(parameter, mean, 0.2)
    return config.to_dict(), layer


def their_output(layer):
    return layer(torch.tensor(X))


@jax.jit
def with_gradients(layer, x, cotangent):
    y, pull_back = jax.vjp(lambda layer, x: layer(x)[0], layer, x)
    return y, *pull_back(cotangent)


@jax.jit
def run(layer, x, cache):
    return layer(x, cache=cache)


def assert_same_layer(config, theirs, **options):
    x = torch.tensor(X, requires_grad=True)
    wanted = theirs(x)
    wanted.backward(torch.tensor(COTANGENT))
    layer = GatedDeltaNet.from_transformers(config, theirs.state_dict(), **options)
    y, gradients, dx = with_gradients(layer, X, COTANGENT)
    assert_close(y, wanted, 1e-4, "y")
    assert_close(dx, x.grad, 1e-3, "dx")

    # Loading only rearranges, so it also puts their gradients in the order of ours.
    by_name = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    wanted_gradients = nnx.state(GatedDeltaNet.from_transformers(config, by_name))
    assert len(wanted_gradients) == 13
    for name, gradient in wanted_gradients.items():
        assert_close(getattr(gradients, name)[...], gradient[...], 1e-3, name)


@pytest.mark.parametrize(("model_type", "settings"), MODELS, ids=str)
def test_outputs_and_gradients(model_type, settings):
    assert_same_layer(*their_layer(model_type, **settings))


def test_outputs_and_gradients_on_the_kernels():
    assert_same_layer(*their_layer("qwen3_5_text"), implementation="triton")


@pytest.mark.parametrize("zeroed", [None, "conv", "recurrent"])
def test_decoding_equals_their_one_pass_and_needs_both_states(zeroed):
    config, theirs = their_layer("qwen3_5_text")
    layer = GatedDeltaNet.from_transformers(config, theirs.state_dict())
    _, cache = run(layer, X[:, :70], layer.init_cache(2))
    if zeroed:
        cache = cache._replace(**{zeroed: jnp.zeros_like(getattr(cache, zeroed))})
    for t in range(70, 75):
        y, cache = run(layer, X[:, t : t + 1], cache)
    wanted = their_output(theirs)[:, -1:]
    if zeroed:
        with pytest.raises(AssertionError, match="error"):
            assert_close(y, wanted, 1e-2)
    else:
        assert_close(y, wanted, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_weights_come_back_bit_for_bit(dtype):
    config, theirs = their_layer("qwen3_5_text")
    weights, name = theirs.to(dtype).state_dict(), str(dtype).removeprefix("torch.")
    back = GatedDeltaNet.from_transformers(config, weights, param_dtype=name).to_transformers()
    assert back.keys() == weights.keys()
    for key, value in back.items():
        assert value.dtype == name
        np.testing.assert_array_equal(value.astype("float32"), weights[key].float(), strict=True)


def test_a_qwen3_next_layer_is_written_as_a_qwen3_5_layer():
    config, source = their_layer("qwen3_next")
    layer = GatedDeltaNet.from_transformers(config, source.state_dict())
    config, target = their_layer("qwen3_5_text")
    weights = layer.to_transformers(config)
    target.load_state_dict({name: torch.tensor(np.array(x)) for name, x in weights.items()})
    assert_close(their_output(target), their_output(source), 1e-5)


def test_olmo_hybrid_loads_from_its_file_and_may_leave_beta_undoubled(tmp_path):
    config, theirs = their_layer("olmo_hybrid", linear_allow_neg_eigval=False)
    small = {"vocab_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    small |= {"num_attention_heads": 2, "pad_token_id": 0, "eos_token_id": 1}
    small |= {"layer_types": ["linear_attention", "full_attention"]}
    model = transformers.OlmoHybridModel(transformers.OlmoHybridConfig(**SIZES, **small))
    model.layers[0].linear_attn.load_state_dict(theirs.state_dict())
    model.save_pretrained(tmp_path)
    stored, prefix = load_file(tmp_path / "model.safetensors"), "layers.0.linear_attn."
    weights = {name.removeprefix(prefix): x for name, x in stored.items() if prefix in name}
    y, _ = run(GatedDeltaNet.from_transformers(config, weights), X, None)
    assert_close(y, their_output(theirs), 1e-4)


def test_the_layer_owns_its_weights():
    config, theirs = their_layer("qwen3_5_text")
    weights = theirs.state_dict()
    layer = GatedDeltaNet.from_transformers(config, weights)
    for tensor in weights.values():
        tensor.zero_()
    assert all(x.all() for x in layer.to_transformers().values())


@pytest.mark.parametrize(("model_type", "settings"), MODELS, ids=str)
def test_weights_go_back_under_the_names_that_they_came_with(model_type, settings):
    config, theirs = their_layer(model_type, **settings)
    back = GatedDeltaNet.from_transformers(config, theirs.state_dict()).to_transformers()
    np.testing.assert_equal(
        jax.device_get(back), {n: x.numpy() for n, x in theirs.state_dict().items()}
    )


@pytest.mark.parametrize(
    ("option", "value", "model_type", "settings"),
    [
        ("eps", 0.03, "qwen3_5_text", {"rms_norm_eps": 0.03}),
        ("gate_activation", "sigmoid", "qwen4_exp_text", {"output_gate_type": "sigmoid"}),
        ("allow_neg_eigval", True, "olmo_hybrid", {}),
    ],
)
def test_an_option_is_exported_only_to_a_model_that_has_it(option, value, model_type, settings):
    config, theirs = their_layer("qwen3_5_text")
    layer = GatedDeltaNet.from_transformers(config, theirs.state_dict())
    setattr(layer, option, value)
    with pytest.raises(ValueError, match=f"the layer has {option}={value!r}"):
        layer.to_transformers()
    config, theirs = their_layer(model_type, **settings)
    layer.eps = 1e-5 if model_type == "olmo_hybrid" else layer.eps
    weights = layer.to_transformers(config)
    theirs.load_state_dict({name: torch.tensor(np.array(x)) for name, x in weights.items()})
    assert_close(layer(X)[0], their_output(theirs), 1e-4)


def test_a_qwen3_5_config_can_name_the_output_gate():
    config, theirs = their_layer("qwen3_5_text")
    config |= {"output_gate_type": "sigmoid"}
    assert GatedDeltaNet.from_transformers(config, theirs.state_dict()).gate_activation == "sigmoid"


def test_layers_stacked_for_a_scan_keep_their_axis():
    config, theirs = their_layer("qwen3_next")
    layer = GatedDeltaNet.from_transformers(config, theirs.state_dict())
    stacked = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), layer).to_transformers()
    for name, x in theirs.state_dict().items():
        np.testing.assert_array_equal(stacked[name], np.stack([x, 2 * x]))
