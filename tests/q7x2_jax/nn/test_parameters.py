"""The Flax layer's parameters: their stored format, first values and sharding."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, PartitionSpec

from q7x2_jax.nn import GatedDeltaNet

CONFIG = {
    "model_type": "qwen3_5_text",
    "hidden_size": 7,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
}
SIZES = {"num_k_heads": 2, "num_v_heads": 6, "head_k_dim": 16, "head_v_dim": 8}
FORMAT = {
    "q_kernel": ((7, 2, 16), ("data", "model", None)),
    "k_kernel": ((7, 2, 16), ("data", "model", None)),
    "v_kernel": ((7, 2, 3, 8), ("data", "model", None, None)),
    "z_kernel": ((7, 2, 3, 8), ("data", "model", None, None)),
    "b_kernel": ((7, 2, 3), ("data", "model", None)),
    "a_kernel": ((7, 2, 3), ("data", "model", None)),
    "q_conv": ((2, 16, 4), ("model", None, None)),
    "k_conv": ((2, 16, 4), ("model", None, None)),
    "v_conv": ((2, 3, 8, 4), ("model", None, None, None)),
    "a_log": ((2, 3), ("model", None)),
    "dt_bias": ((2, 3), ("model", None)),
    "norm_scale": ((8,), (None,)),
    "out_kernel": ((2, 3, 8, 7), ("model", None, None, "data")),
}


def abstract_layer(**options):
    return nnx.eval_shape(lambda: GatedDeltaNet(7, **SIZES, **options, rngs=nnx.Rngs(0)))


def numbered_weights():
    shapes = jax.eval_shape(GatedDeltaNet.to_transformers, abstract_layer())
    return {name: np.arange(x.size, dtype="float32").reshape(x.shape) for name, x in shapes.items()}


def test_names_and_shapes_are_the_stored_format():
    layer = abstract_layer(param_dtype="bfloat16")
    stored = nnx.to_pure_dict(nnx.state(layer))
    assert {name: x.shape for name, x in stored.items()} == {k: v[0] for k, v in FORMAT.items()}
    assert {str(x.dtype) for x in stored.values()} == {"bfloat16"}
    assert nnx.state(layer, nnx.Param).keys() == stored.keys()
    assert [x.shape for x in layer.init_cache(5)] == [(5, 3, 2, 56), (5, 6, 16, 8)]


def test_what_each_index_of_the_stored_format_means():
    weights = numbered_weights()
    layer = GatedDeltaNet.from_transformers(CONFIG, weights)
    qkv, conv = weights["in_proj_qkv.weight"], weights["conv1d.weight"]
    head = 1 * 3 + 2  # The last of the three value heads that read key head 1.
    assert layer.q_kernel[5, 1, 9] == qkv[16 + 9, 5]
    assert layer.k_kernel[5, 1, 9] == qkv[32 + 16 + 9, 5]
    assert layer.v_kernel[5, 1, 2, 4] == qkv[64 + head * 8 + 4, 5]
    assert layer.v_conv[1, 2, 4, 3] == conv[64 + head * 8 + 4, 0, 3]
    assert layer.a_log[1, 0] == weights["A_log"][3]
    assert layer.out_kernel[1, 2, 4, 5] == weights["out_proj.weight"][5, head * 8 + 4]


def test_first_values():
    sizes = {"num_k_heads": 512, "num_v_heads": 512, "head_k_dim": 1, "head_v_dim": 1}
    layer = jax.tree.map(np.asarray, GatedDeltaNet(32, **sizes, rngs=nnx.Rngs(0)))
    rate, step = np.exp(layer.a_log[...]), np.logaddexp(0, layer.dt_bias[...])
    for values, low, high in [(rate, 0.01, 16), (np.log10(step), -3, -1)]:
        assert low <= values.min() and values.max() <= high
        quartiles = (np.quantile(values, [0.25, 0.5, 0.75]) - low) / (high - low)
        np.testing.assert_allclose(quartiles, [0.25, 0.5, 0.75], atol=0.08)
    for name in "q_kernel", "v_kernel", "b_kernel", "out_kernel":
        fan_in = 512 if name == "out_kernel" else 32
        assert getattr(layer, name)[...].std() == pytest.approx(fan_in**-0.5, rel=0.05)
    assert 0.49 < np.abs(layer.q_conv[...]).max() <= 0.5
    assert (layer.q_kernel[...] != layer.k_kernel[...]).any()
    assert layer.norm_scale[...] == 1


def test_kernel_init_sees_matrices():
    seen = []

    def kernel_init(key, shape, dtype):
        seen.append(shape)
        return np.zeros(shape, dtype)

    abstract_layer(kernel_init=kernel_init)
    assert seen == [(7, 32), (7, 32), (7, 48), (7, 48), (7, 6), (7, 6), (48, 7)]


@pytest.mark.parametrize("loaded", [False, True])
def test_sharding_becomes_metadata(loaded):
    mesh = Mesh(np.array([jax.devices()[:1]]), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    sharding, weights = {"embed": "data", "heads": "model"}, numbered_weights()
    with jax.set_mesh(mesh):
        if loaded:
            layer = GatedDeltaNet.from_transformers(CONFIG, weights, sharding=sharding)
            assert layer.q_kernel[...].sharding.mesh == mesh
        else:
            layer = abstract_layer(sharding=sharding)
        specs = nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(layer)))
    assert specs == {name: PartitionSpec(*spec) for name, (_, spec) in FORMAT.items()}
