"""What should be equal on all devices, and is not, gives NaN. The other rows stay right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from q7x2_jax import parallel
from q7x2_jax.nn import GatedDeltaNet
from tests.support.meshes import make_mesh

X = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)
OFFSETS, MASK = np.int32([[0, 3, 8]] * 2), np.ones((2, 8), bool)
CUT, EACH = jax.P(None, "time"), jax.P("time")


def convolve(x, **given):
    return parallel.causal_conv1d(x, np.ones((4, 4), np.float32), axis_name="time", **given)[0]


def rule(x, **given):
    x, gates = x[:, :, None], jnp.full_like(x[..., :1], 0.5)
    options = {"g": -gates, "beta": gates, "normalize_qk": True, "axis_name": "time"}
    return parallel.chunk_gated_delta_rule(x, x, x, **options, **given)[0]


def layer(x, conv=None, **given):
    sizes = {"num_k_heads": 1, "num_v_heads": 1, "head_k_dim": 4, "head_v_dim": 4}
    shapes = nnx.eval_shape(lambda: GatedDeltaNet(4, **sizes, rngs=nnx.Rngs(0)))
    layer = jax.tree.map(lambda x: jnp.full(x.shape, 0.5), shapes)
    if conv is not None:
        given |= {"cache": layer.init_cache(2)._replace(conv=conv), "attention_mask": MASK}
    return layer(x, axis_name="time", **given)[0]


@pytest.mark.parametrize(
    ("call", "name", "value", "check_vma"),
    [
        (convolve, "cu_seqlens", OFFSETS, True),
        (convolve, "cu_seqlens", OFFSETS, False),
        (convolve, "initial_state", np.ones((2, 3, 4), np.float32), False),
        (rule, "cu_seqlens", OFFSETS, False),
        (rule, "initial_state", np.ones((2, 1, 4, 4), np.float32), True),
        (layer, "cu_seqlens", OFFSETS, True),
        (layer, "attention_mask", MASK, True),
        (layer, "conv", np.ones((2, 3, 1, 12), np.float32), True),
    ],
)
def test_values_that_differ_between_devices(call, name, value, check_vma):
    equal = np.stack([value, value])
    unequal = equal.copy()
    unequal[1, 0] = [0, 3, 6] if name == "cu_seqlens" else 0  # The second device's first row.

    @jax.jit
    @jax.shard_map(in_specs=(CUT, EACH), out_specs=CUT, check_vma=check_vma)
    def run(x, own):
        return call(x, **{name: own[0]})

    with jax.set_mesh(make_mesh(time=2)):
        wanted, got = (np.asarray(run(X, each)) for each in (equal, unequal))
    reach = 3 if (call, name) == (convolve, "initial_state") else 8
    assert np.isfinite(wanted).all() and np.isnan(got[0, :reach]).all()
    np.testing.assert_array_equal(got[0, reach:], wanted[0, reach:])
    np.testing.assert_array_equal(got[1], wanted[1])
