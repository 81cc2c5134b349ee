"""With `batch_invariant`, the layers of Flax, torch and transformers all give one call's bits."""

import copy
import functools
import itertools

import jax
import numpy as np
import pytest
import torch
import transformers

import q7x2_jax
import torch_bridge
from tests.support import HAS_GPU, assert_close
from tests.support.bits import LONGEST, differing, hard_sequence
from tests.support.models import HIDDEN, OUTPUTS, SIZES, linear_layers, small_model, tokens
from tests.support.packs import with_cache

X = np.random.default_rng(0).integers(-2, 3, (2, 150, HIDDEN)).astype(np.float32)
PIECES = list(itertools.pairwise([0, 62, 63, 64, 65, 127, 128, 129]))
FAMILIES = {
    "qwen3_5": ("GatedDeltaNet", SIZES),
    "kimi_linear": ("KimiDeltaAttention", {"num_heads": 4, "head_dim": 16}),
}
each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def device():
    """That of JAX, since a CPU and a GPU give different bits."""
    return "cuda" if HAS_GPU else "cpu"


@functools.cache
@torch.no_grad()
def stock_layer(family):
    """Its projections are exact on `X`, in any order of summing. The last only picks channels."""
    model = small_model(family)
    layer = linear_layers(model)[-1]
    for name, x in layer.named_parameters():
        if name.startswith(("out_proj", "o_proj")):
            x.copy_(torch.eye(*x.shape))
        elif "proj" in name:
            x.copy_((x * 8).round() / 16)
    return layer, model.config


def flax_layer(family):
    layer, config = stock_layer(family)
    kind = getattr(q7x2_jax.nn, FAMILIES[family][0])
    return kind.from_transformers(config.to_dict(), layer.state_dict(), batch_invariant=True)


def torch_layer(family, device):
    (stock, config), (kind, sizes) = stock_layer(family), FAMILIES[family]
    options = {"eps": config.rms_norm_eps, "batch_invariant": True, "device": device}
    layer = getattr(torch_bridge.nn, kind)(HIDDEN, **sizes, **options)
    layer.load_state_dict(stock.state_dict())
    return layer


@jax.jit
@jax.default_matmul_precision("float32")
def run_flax(layer, x, **given):
    return layer(x, **given)


@functools.cache
def whole(family):
    out = np.asarray(run_flax(flax_layer(family), X)[0])
    assert_close(out, stock_layer(family)[0](torch.tensor(X)), OUTPUTS)
    return out


@pytest.fixture(params=["flax", "torch"])
def layer(request, family, device):
    """The layer, and its call on NumPy arrays."""
    if request.param == "flax":
        own = flax_layer(family)
        return own, functools.partial(run_flax, own)
    own, convert = torch_layer(family, device), functools.partial(torch.tensor, device=device)

    @torch.no_grad()
    def call(x, cache=None, **given):
        return own(convert(x), cache=cache, **jax.tree.map(convert, given))

    return own, call


@each_family
def test_prefill_in_pieces_and_single_tokens(family, layer):
    (own, call), wanted = layer, whole(family)
    cache = own.init_cache(2)
    for start, end in PIECES:
        y, cache = call(X[:, start:end], cache=cache)
        assert not differing(y, wanted[:, start:end])


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_drafts_in_a_pool(family, layer):
    (own, call), wanted = layer, whole(family)
    _, pool = call(X[:, :62], cache=own.init_cache(7), state_indices=np.int32([5, 1]))
    slots = np.int32([[0, 5, 2], [3, 4, 6]])
    for done, starts in (62, [5, 1]), (64, slots[:, 1]), (67, slots[:, 2]):
        span, indices = slice(done, done + 3), {"start_indices": np.int32(starts)}
        y, pool = call(X[:, span], cache=pool, state_indices=slots, **indices)
        assert not differing(y, wanted[:, span])


@each_family
@torch.no_grad()
def test_a_patched_layer(family, device):
    (stock, config), wanted = stock_layer(family), whole(family)
    layer = torch_bridge.patch_transformers(copy.deepcopy(stock).to(device), batch_invariant=True)
    x, cache = torch.tensor(X, device=device), transformers.DynamicCache(config=config)
    for start, end in PIECES:
        assert not differing(layer(x[:, start:end], cache), wanted[:, start:end])
    numbers = torch.tensor([[0] * 37 + [1] * 150], device=device)
    packed = layer(torch.cat([x[:1, :37], x[1:]], 1), seq_idx=numbers)
    assert not differing(packed[0, 37:], wanted[1])


def test_a_patched_model_generates_and_trains(device):
    stock, ids = small_model("qwen3_5", device), tokens(device, length=60)
    patched = torch_bridge.patch_transformers(copy.deepcopy(stock), batch_invariant=True)
    for options in ({"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}):
        found, wanted = (x.generate(ids, max_new_tokens=6, **options) for x in (patched, stock))
        assert torch.equal(found, wanted)
    for model in (patched, stock):
        cache = with_cache(model, transformers.DynamicCache(config=model.config))
        model(ids, labels=ids, **cache).loss.backward()
    found, wanted = (linear_layers(x)[0].in_proj_qkv.weight.grad for x in (patched, stock))
    assert_close(found, wanted, 1e-3)


@pytest.mark.parametrize("invariant", [False, True])
@torch.no_grad()
def test_a_copy_of_a_patched_layer_refuses_the_other_kind_of_cache(invariant, device):
    stock, config = stock_layer("qwen3_5")
    writer, reader = (
        copy.deepcopy(torch_bridge.patch_transformers(copy.deepcopy(stock), batch_invariant=x)).to(
            device
        )
        for x in (not invariant, invariant)
    )
    x, cache = torch.tensor(X, device=device), transformers.DynamicCache(config=config)
    writer(x[:, :62], cache)
    with pytest.raises(ValueError, match=f"batch_invariant={invariant}, and the cache"):
        reader(x[:, 62:63], cache)
    assert_close(writer(x[:, 62:63], cache), whole("qwen3_5")[:, 62:63], OUTPUTS)


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["triton", pytest.param("mosaic", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("gate", ["head", "channel"])
@pytest.mark.parametrize("length", [1, 200, LONGEST])
def test_the_rule_from_torch(how, gate, length):
    arrays = {
        x: jax.numpy.asarray(y[None]) for x, y in hard_sequence(gate, "bfloat16", length).items()
    }
    options = {"implementation": how, "batch_invariant": True, "normalize_qk": True}
    out, pull_back = jax.vjp(lambda x: q7x2_jax.chunk_gated_delta_rule(**x, **options)[0], arrays)
    tensors = {name: torch_bridge.to_torch(x).requires_grad_() for name, x in arrays.items()}
    found, _ = torch_bridge.chunk_gated_delta_rule(**tensors, **options)
    found.backward(tensors["v"].detach())
    assert not differing(found.detach(), out)
    for name, wanted in pull_back(arrays["v"])[0].items():
        assert not differing(tensors[name].grad, wanted), name


def test_what_cannot_keep_the_promise_raises():
    with pytest.raises(ValueError, match="batch_invariant needs the kernels"):
        torch_bridge.nn.GatedDeltaNet(8, **SIZES, implementation="xla", batch_invariant=True)
    with pytest.raises(TypeError, match="batch_invariant must be True or False"):
        torch_bridge.patch_transformers(small_model("qwen3_5"), batch_invariant="yes")
    with pytest.raises(ValueError, match="takes no axis_name"):
        flax_layer("qwen3_5")(X, axis_name="time")
    with pytest.raises(ValueError, match="takes no group"):
        torch_layer("qwen3_5", "cpu")(torch.tensor(X), group=object())
    ordinary = torch_bridge.nn.GatedDeltaNet(HIDDEN, **SIZES).init_cache(2)
    with pytest.raises(ValueError, match=r"cache.recurrent must have shape \[2, 4, 1792\]"):
        torch_layer("qwen3_5", "cpu")(torch.tensor(X), cache=ordinary)
