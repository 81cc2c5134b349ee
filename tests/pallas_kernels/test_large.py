"""Arrays past 2³¹ elements, and grids past 65,535 programs.

The input repeats one short packed sequence, so the last repeat must give what the first does.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import q7x2_jax
from tests.support import assert_close, normal, rms
from tests.support.rule import rule_inputs

pytestmark = [pytest.mark.gpu, pytest.mark.large]

PERIOD = 1000
REPEATS = 2**31 // (PERIOD * 4096) + 2


def assert_periodic(op, tokens, **rest):
    @jax.jit
    def ends(tokens):
        repeated = {
            name: jnp.tile(x, (1, REPEATS) + (1,) * (x.ndim - 2)) for name, x in tokens.items()
        }
        out, pull_back = jax.vjp(lambda x: jax.tree.leaves(op(**x, **rest))[0], repeated)
        assert out.size > 2**31
        return [(x[:, :PERIOD], x[:, -PERIOD:]) for x in jax.tree.leaves((out, pull_back(out)))]

    found = ends(tokens)
    assert rms(found[0][0]) > 0
    for first, last in found:
        assert_close(last, first, 1e-2)


def activations(*shape):
    return normal(np.random.default_rng(shape), 1, PERIOD, *shape, dtype="bfloat16")


OFFSETS = np.arange(REPEATS + 1) * PERIOD


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("chunk_gated_delta_rule", "triton"),
        pytest.param("chunk_gated_delta_rule", "mosaic", marks=pytest.mark.hopper),
        ("recurrent_gated_delta_rule", "triton"),
    ],
)
def test_rule(name, kernels):
    arrays = rule_inputs(1, PERIOD, (8, 32), dtype="bfloat16", state=False)
    assert_periodic(getattr(q7x2_jax, name), arrays, cu_seqlens=OFFSETS, implementation=kernels)


def test_convolution():
    weight = normal(np.random.default_rng(0), 4096, 4)
    assert_periodic(
        q7x2_jax.causal_conv1d, {"x": activations(4096)}, weight=weight, cu_seqlens=OFFSETS
    )


def test_norm():
    assert_periodic(
        q7x2_jax.gated_rmsnorm, {"x": activations(32, 128), "z": activations(32, 128)[:, ::-1]}
    )


def test_gating():
    q, b, ones = activations(16, 128), activations(32), np.ones(32, np.float32)
    out = lambda **arrays: q7x2_jax.fused_gdn_gating(**arrays)[0] + 1  # noqa: E731
    assert_periodic(out, {"q": q, "k": q, "b": b, "a": b}, a_log=ones, dt_bias=ones)


def test_mask():
    mask = np.arange(PERIOD * REPEATS)[None] % 5 > 0
    assert_periodic(
        q7x2_jax.apply_padding_mask, {"hidden_states": activations(4096)}, attention_mask=mask
    )


def test_rope():
    weight, positions = np.ones(128, np.float32), np.arange(PERIOD * REPEATS) % PERIOD
    assert_periodic(
        q7x2_jax.split_qkv_rmsnorm_rope,
        {"qkv": activations(40 * 128)},
        cos_sin_cache=q7x2_jax.rope_cache(PERIOD, 128),
        positions=positions,
        num_q_heads=32,
        num_kv_heads=4,
        q_weight=weight,
        k_weight=weight,
    )


@pytest.mark.parametrize(
    ("name", "lengths"),
    [("parametric_attention", [1, 700, 0, 299]), ("parametric_attention_pool", [1] * PERIOD)],
)
def test_parametric_attention(name, lengths):
    query = normal(np.random.default_rng(0), 4096, scale=0.02)
    op, lengths = getattr(q7x2_jax, name), np.tile(lengths, REPEATS)
    assert_periodic(lambda x: op(x[0], query, lengths)[None], {"x": activations(4096)})


def test_the_last_slot_of_a_pool():
    arrays = rule_inputs(1, 1, (16, 32), dtype="bfloat16")
    wanted = q7x2_jax.recurrent_gated_delta_rule(**arrays, output_final_state=True)

    @jax.jit
    def step(state):
        pool = jnp.zeros((4100, *state.shape[1:])).at[-1:].set(state)
        slots = {"initial_state": pool, "state_indices": np.array([4099])}
        out, pool = q7x2_jax.recurrent_gated_delta_rule(**arrays | slots)
        return out, pool[-1:]

    jax.tree.map(np.testing.assert_array_equal, step(arrays["initial_state"]), wanted)


def test_from_torch():
    import torch

    import torch_bridge

    x = torch.randn(1, PERIOD, 4096, device="cuda", dtype=torch.bfloat16).repeat(1, REPEATS, 1)
    y = torch_bridge.gated_rmsnorm(x, x)
    assert torch.equal(y[:, -PERIOD:], torch_bridge.gated_rmsnorm(x[:, :PERIOD], x[:, :PERIOD]))
