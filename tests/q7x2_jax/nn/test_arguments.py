"""What the Flax layer says to bad arguments, and what importing it needs."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import q7x2_jax
from q7x2_jax.nn import GatedDeltaNet, GatedDeltaNetCache

SIZES = {"hidden_size": 12, "num_k_heads": 2, "num_v_heads": 4, "head_k_dim": 8, "head_v_dim": 6}
CONFIG = {
    "model_type": "qwen3_5_text",
    "hidden_size": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_conv_kernel_dim": 4,
}
X = np.zeros((2, 5, 12), np.float32)
CONV, RECURRENT = np.zeros((2, 3, 2, 28), np.float32), np.zeros((2, 4, 8, 6), np.float32)


@pytest.fixture(scope="module")
def layer():
    return nnx.eval_shape(lambda: GatedDeltaNet(**SIZES, rngs=nnx.Rngs(0)))


@pytest.fixture(scope="module")
def weights(layer):
    shapes = jax.eval_shape(GatedDeltaNet.to_transformers, layer)
    return {name: np.zeros(x.shape, x.dtype) for name, x in shapes.items()}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hidden_size": 0}, ValueError, "hidden_size must be at least 1, got 0"),
        ({"head_k_dim": 8.0}, TypeError, "head_k_dim must be an int, got 8.0"),
        ({"num_v_heads": 3}, ValueError, "multiple of num_k_heads=2, got 3"),
        ({"conv_kernel_size": 1}, ValueError, "conv_kernel_size must be from 2 to 8, got 1"),
        ({"conv_kernel_size": 9}, ValueError, "conv_kernel_size must be from 2 to 8, got 9"),
        ({"eps": 0}, ValueError, "eps must be above 0"),
        ({"eps": -1}, ValueError, "eps must not be negative"),
        ({"gate_activation": "gelu"}, ValueError, "gate_activation must be .* got 'gelu'"),
        ({"allow_neg_eigval": "no"}, TypeError, "allow_neg_eigval must be True or False"),
        ({"dtype": jnp.int8}, TypeError, "^dtype must be float32, .*int8"),
        ({"param_dtype": "bf16"}, TypeError, "param_dtype must be float32, .* got 'bf16'"),
        ({"implementation": "cuda"}, ValueError, "implementation must be .* got 'cuda'"),
        ({"sharding": ("data", "model")}, TypeError, "sharding must map"),
        ({"sharding": {"head": "model"}}, ValueError, "sharding can have .* got 'head'"),
        ({"sharding": {"heads": 0}}, TypeError, r"sharding\['heads'\] must name a mesh axis"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        GatedDeltaNet(**SIZES | options, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[0]}, ValueError, r"x must have shape \[B, T, D=12\], got \[5, 12\]"),
        ({"x": X[..., :3]}, ValueError, r"x must have shape \[B, T, D=12\], got \[2, 5, 3\]"),
        ({"x": X.astype(np.int32)}, TypeError, "x must be float32, .* got int32"),
        ({"attention_mask": np.ones((2, 4))}, ValueError, "attention_mask must have shape"),
        ({"attention_mask": np.full((2, 5), 2)}, ValueError, "must hold only 0 and 1, got 2"),
        ({"attention_mask": np.zeros((2, 5))}, ValueError, "only float zeros"),
        ({"attention_mask": np.tri(2, 10, 4, bool)}, ValueError, "without a cache, .* got 10"),
        (
            {"attention_mask": np.ones((2, 5)), "cu_seqlens": np.array([[0, 5]] * 2)},
            ValueError,
            "attention_mask and cu_seqlens cannot both be given",
        ),
        ({"cu_seqlens": np.array([[0, 6]] * 2)}, ValueError, "between 0 and T=5, got 6"),
        ({"cache": (CONV, RECURRENT)}, TypeError, "must be a GatedDeltaNetCache, .* got tuple"),
        (
            {"cache": GatedDeltaNetCache(CONV, RECURRENT[:1])},
            ValueError,
            r"cache.recurrent must have shape \[sequences=2, Hv=4, K=8, V=6\]",
        ),
        (
            {"cache": GatedDeltaNetCache(CONV, RECURRENT), "cu_seqlens": np.array([[0, 1, 5]] * 2)},
            ValueError,
            r"cache.conv must have shape \[sequences=4, ",
        ),
        ({"axis_name": "time"}, ValueError, "axis_name must be an axis of a jax.shard_map"),
    ],
)
def test_bad_calls(layer, arguments, error, message):
    with pytest.raises(error, match=message):
        layer(**{"x": X} | arguments)


def test_a_negative_batch_size(layer):
    with pytest.raises(ValueError, match="batch_size must be at least 0, got -1"):
        layer.init_cache(-1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type must be one of .* got 'llama'"),
        ({"model_type": "qwen3_5_vision"}, "got 'qwen3_5_vision'"),
        ({"model_type": "llava", "text_config": CONFIG}, "got 'llava'"),
        ({"hidden_act": "gelu"}, "hidden_act must be .* got 'gelu'"),
        ({"model_type": "qwen4", "output_gate_type": "tanh"}, "output_gate_type .* got 'tanh'"),
        ({"linear_key_head_dim": None}, "lacks linear_key_head_dim"),
        ({"model_type": "qwen3_next"}, "lacks 'in_proj_qkvz.weight'"),
        ({"hidden_size": 13}, r"'in_proj_qkv.weight'\] must have shape \[56, 13\].* \[56, 12\]"),
    ],
)
def test_bad_configs(weights, changes, message):
    with pytest.raises(ValueError, match=message):
        GatedDeltaNet.from_transformers(CONFIG | changes, weights)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"conv1d.bias": np.zeros(56)}, ValueError, "does not use: 'conv1d.bias'"),
        ({"A_log": [0.0] * 4}, TypeError, r"weights\['A_log'\] must be an array, got list"),
        ({"A_log": np.zeros(4, np.int32)}, TypeError, "must hold floats .* got int32"),
        ({"A_log": np.zeros(4, jnp.float8_e4m3fn)}, TypeError, "not quantised, got float8"),
    ],
)
def test_bad_weights(weights, changes, error, message):
    with pytest.raises(error, match=message):
        GatedDeltaNet.from_transformers(CONFIG, weights | changes)


def test_weights_that_keep_their_prefix(weights):
    prefixed = {f"linear_attn.{name}": x for name, x in weights.items()}
    with pytest.raises(ValueError, match=r"without a prefix; got 'linear_attn\."):
        GatedDeltaNet.from_transformers(CONFIG, prefixed)


def test_a_path_in_place_of_the_config_or_the_weights(weights):
    with pytest.raises(TypeError, match=r"config must be a dict, .* got str"):
        GatedDeltaNet.from_transformers("config.json", weights)
    with pytest.raises(TypeError, match="weights must map names to arrays, got str"):
        GatedDeltaNet.from_transformers(CONFIG, "model.safetensors")


def test_another_attribute_is_still_missing():
    assert not hasattr(q7x2_jax, "layers")


IMPORTS = """
import sys, pytest, q7x2_jax
assert not {"flax", "torch"} & set(sys.modules)

sys.modules["flax"] = None
for statement in "q7x2_jax.nn", "import q7x2_jax.nn", "from q7x2_jax import nn":
    with pytest.raises(ImportError) as raised:
        exec(statement)
    assert 'pip install "flax>=' in str(raised.value), raised.value

del sys.modules["flax"]
layer = q7x2_jax.nn.GatedDeltaNet
from q7x2_jax.nn import GatedDeltaNet
assert layer is GatedDeltaNet and "torch" not in sys.modules
"""


def test_flax_is_imported_only_for_the_layers():
    root = Path(q7x2_jax.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", IMPORTS], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
