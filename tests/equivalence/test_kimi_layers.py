"""`KimiDeltaAttention` in Flax and in torch, and the covers for FLA, against transformers."""

import inspect

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx

import q7x2_jax
import torch_bridge
from tests.support import as_numpy, assert_close
from tests.support.models import (
    GRADIENTS,
    HIDDEN,
    LENGTH,
    OUTPUTS,
    assert_same_gradients,
    gradients,
    hidden,
    linear_layers,
    small_model,
    weighted_sum,
    without_tf32,
)
from torch_bridge.fla import chunk_kda, fused_recurrent_kda

OPTIONS = {
    "kimi_linear": {},
    "glm5_next_multimodal": {"lower_bound": -5.0},
    "bailing_hybrid": {"lower_bound": -5.0, "low_rank": False, "eps": 1e-6},
}
every_family = pytest.mark.parametrize("family", OPTIONS)
PIECES = [LENGTH - 4, LENGTH - 1]  # A prompt, a few tokens, and one more.


@every_family
@jax.default_matmul_precision("highest")
def test_the_flax_layer(family):
    model = small_model(family)
    stock, config, x = linear_layers(model)[0], model.config.to_dict(), hidden().requires_grad_()
    layer = q7x2_jax.nn.KimiDeltaAttention.from_transformers(config, stock.state_dict())
    wanted = stock(x)
    y, pull_back = jax.vjp(jax.jit(lambda layer, x: layer(x)[0]), layer, as_numpy(x).astype("f"))
    assert_close(y, wanted, OUTPUTS)

    cotangent = torch.randn(wanted.shape, generator=torch.Generator().manual_seed(0))
    of_layer, of_x = pull_back(cotangent.numpy())
    got = of_layer.to_transformers() | {"x": of_x}
    theirs = gradients(stock, (wanted * cotangent).sum(), x=x)
    assert got.keys() == theirs.keys()
    for name, gradient in theirs.items():
        assert got[name].shape == gradient.shape
        assert_close(got[name], gradient, GRADIENTS, name)

    cache, outputs = layer.init_cache(len(x)), []
    for piece in x.detach().tensor_split(PIECES, dim=1):
        y, cache = nnx.jit(lambda layer, x, cache: layer(x, cache=cache))(
            layer, piece.numpy(), cache
        )
        outputs.append(y)
    assert_close(jnp.concatenate(outputs, axis=1), wanted, OUTPUTS)


@every_family
@without_tf32()
def test_the_torch_layer(family, device):
    stock, x = linear_layers(small_model(family, device))[0], hidden(device)
    layer = torch_bridge.nn.KimiDeltaAttention(
        HIDDEN, num_heads=4, head_dim=16, device=device, **OPTIONS[family]
    )
    layer.load_state_dict(stock.state_dict())
    y, wanted = layer(x)[0], stock(x)
    assert_close(y, wanted, OUTPUTS)
    got, theirs = gradients(layer, weighted_sum(y)), gradients(stock, weighted_sum(wanted))
    assert_same_gradients(*({k: v.flatten() for k, v in x.items()} for x in (got, theirs)))

    cache, outputs = layer.init_cache(len(x)), []
    with torch.no_grad():
        for piece in x.tensor_split(PIECES, dim=1):
            y, cache = layer(piece, cache=cache)
            outputs.append(y)
    assert_close(torch.cat(outputs, dim=1), wanted, OUTPUTS)


def test_each_flax_layer_refuses_the_others_models():
    for family, kind in ("kimi_linear", "GatedDeltaNet"), ("qwen3_5", "KimiDeltaAttention"):
        model = small_model(family)
        with pytest.raises(ValueError, match=family):
            getattr(q7x2_jax.nn, kind).from_transformers(
                model.config.to_dict(), linear_layers(model)[0].state_dict()
            )


@pytest.mark.parametrize("lower_bound", [None, -5.0])
@pytest.mark.parametrize("cover", [chunk_kda, fused_recurrent_kda])
def test_the_covers_for_fla(cover, lower_bound, device):
    module = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 21, 2, 16)] * 4 + [(2, 21, 2), (2,), (32,), (2, 2, 16, 16)]
    q, k, v, a, b, a_log, dt_bias, state = (torch.randn(x, generator=generator) for x in shapes)
    rate, raw = a_log.exp()[:, None], a + dt_bias.view(2, 16)
    g = -rate * torch.nn.functional.softplus(raw)
    g = g if lower_bound is None else lower_bound * (rate * raw).sigmoid()
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    wanted, last = inspect.unwrap(module.recurrent_kimi_delta_attention)(
        q, k, v, g, b.sigmoid(), initial_state=state, **options
    )
    got, got_last = cover(
        *(x.to(device) for x in (q, k, v, a, b)),
        A_log=a_log.to(device),
        dt_bias=dt_bias.to(device),
        initial_state=state.mT.to(device),
        lower_bound=lower_bound,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        state_v_first=True,
        **options,
    )
    assert_close(got, wanted, OUTPUTS)
    assert_close(got_last.mT, last, OUTPUTS)
