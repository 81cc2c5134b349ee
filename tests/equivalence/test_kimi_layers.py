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


def kimi_k3(full_rank_gate):
    """A config and a checkpoint's arrays as vLLM reads them, and the layer's output.

    transformers has no K3, so that comes from Kimi Linear's layer with K3's two gates put in.
    """
    stock = linear_layers(small_model("kimi_linear"))[0]
    gate, nested = stock.forget_gate, {"num_heads": 4, "head_dim": 16, "gate_lower_bound": -2.0}
    weights = {name.removeprefix("forget_gate."): x for name, x in stock.state_dict().items()}
    taps = weights.pop("conv1d.weight").chunk(3)
    weights |= {f"{name}_conv1d.weight": x for name, x in zip("qkv", taps, strict=True)}
    config = {"model_type": "kimi_linear", "hidden_size": HIDDEN, "linear_attn_config": nested}
    if full_rank_gate:
        torch.manual_seed(0)
        stock.g_a_proj, stock.g_b_proj = torch.nn.Identity(), torch.nn.Linear(HIDDEN, 64, False)
        del weights["g_a_proj.weight"], weights["g_b_proj.weight"]
        weights["g_proj.weight"] = stock.g_b_proj.weight
        weights["A_log"] = torch.cat([weights["A_log"].flatten(), torch.zeros(12)])
        nested["use_full_rank_gate"] = True
        config = {"model_type": "kimi_k3", "text_config": config | {"hidden_act": "situ"}}

    def bounded(x):
        raw = (gate.f_b_proj(gate.f_a_proj(x)) + gate.dt_bias).unflatten(2, (4, 16))
        return -2.0 * (gate.A_log.exp() * raw).sigmoid()

    gate.forward = bounded
    return config, weights, stock(hidden())


@pytest.mark.parametrize("full_rank_gate", [False, True])
@jax.default_matmul_precision("highest")
@torch.no_grad()
def test_kimi_k3s_bound_and_gate_in_flax(full_rank_gate):
    config, weights, wanted = kimi_k3(full_rank_gate)
    layer = q7x2_jax.nn.KimiDeltaAttention.from_transformers(config, weights)
    assert_close(jax.jit(lambda layer, x: layer(x)[0])(layer, hidden().numpy()), wanted, OUTPUTS)
    again = type(layer).from_transformers(config, layer.to_transformers())
    assert jax.tree.all(jax.tree.map(jnp.array_equal, again, layer))


@pytest.mark.parametrize("implementation", [None, "triton"])
@without_tf32()
@torch.no_grad()
def test_kimi_k3s_checkpoint_in_torch(implementation, device):
    _, weights, wanted = kimi_k3(True)
    options = {"lower_bound": -2.0, "full_rank_gate": True, "implementation": implementation}
    layer = torch_bridge.nn.KimiDeltaAttention(HIDDEN, num_heads=4, head_dim=16, **options)
    torch.nn.ModuleDict({"self_attn": layer}).load_state_dict(
        {f"self_attn.{name}": x for name, x in weights.items()}
    )
    cache, outputs = layer.to(device).init_cache(1), []
    pieces = hidden(device)[:1, :3].split(1, dim=1) if implementation else [hidden(device)[:1]]
    for piece in pieces:  # On the kernels, single tokens take the fused step.
        y, cache = layer(piece, cache=cache)
        outputs.append(y)
    got = torch.cat(outputs, dim=1)
    assert_close(got, wanted[:1, : got.shape[1]], OUTPUTS)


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
