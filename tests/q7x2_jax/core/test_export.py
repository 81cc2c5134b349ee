"""`jax.export` with a batch size that is left open."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import q7x2_jax
from tests.support import assert_close, normal

RNG = np.random.default_rng(0)
WEIGHT, GATE = normal(RNG, 8, 4), normal(RNG, 1)


def rule(function):
    def call(x):
        k, gate = x[:, :, None], jax.nn.sigmoid(x[..., :1])
        return function(k, k, k, g=-gate, beta=gate, normalize_qk=True)[0]

    return call


def layer(length=12, cached=False):
    def call(x):
        module = q7x2_jax.nn.GatedDeltaNet(
            8, num_k_heads=1, num_v_heads=2, head_k_dim=4, head_v_dim=4, rngs=nnx.Rngs(0)
        )
        cache = jax.tree.map(lambda y: jnp.ones((x.shape[0], *y.shape[1:])), module.init_cache(1))
        return module(x[:, :length], cache=cache if cached else None)[0]

    return call


CALLS = {
    "chunked": rule(q7x2_jax.chunk_gated_delta_rule),
    "recurrent": rule(q7x2_jax.recurrent_gated_delta_rule),
    "conv": lambda x: q7x2_jax.causal_conv1d(x, WEIGHT)[0],
    "update": lambda x: q7x2_jax.causal_conv1d_update(x[:, :1], x[:, 1:4], WEIGHT)[0],
    "gating": lambda x: q7x2_jax.fused_gdn_gating(
        x[:, :, None], x[:, :, None], b=x[..., :1], a=x[..., :1], a_log=GATE, dt_bias=GATE
    )[0],
    "norm": lambda x: q7x2_jax.gated_rmsnorm(x, x, WEIGHT[:, 0]),
    "mask": lambda x: q7x2_jax.apply_padding_mask(x, x[..., 0] > 0),
    "rope": lambda x: q7x2_jax.split_qkv_rmsnorm_rope(
        x[..., :6],
        q7x2_jax.rope_cache(12, 2),
        jnp.ones(x.shape[:2], int),
        num_q_heads=1,
        num_kv_heads=1,
    )[0],
    "layer": layer(),
    "layer, prefill": layer(cached=True),
    "layer, step": layer(1, cached=True),
}


@pytest.mark.parametrize("name", CALLS)
def test_one_program_serves_any_batch_in_both_passes(name):
    @jax.jit
    def both(x):
        y, pull_back = jax.vjp(CALLS[name], x)
        return y, *pull_back(y)

    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 12, 8"), jnp.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        exported, x = jax.export.export(both, platforms=["cpu"])(any_batch), normal(RNG, 3, 12, 8)
        for got, wanted in zip(exported.call(x), both(x), strict=True):
            assert_close(got, wanted, 1e-5)
