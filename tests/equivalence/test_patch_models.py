"""A patched model of every family against the same model as transformers runs it."""

import copy
import inspect
from unittest import mock

import accelerate
import peft
import pytest
import torch
from transformers import Cache, DynamicCache

from tests.support import assert_close
from tests.support.models import (
    FAMILIES,
    LENGTH,
    OUTPUTS,
    assert_same_gradients,
    gradients,
    left_padding,
    linear_layers,
    ops_called,
    small_model,
    tokens,
    weighted_sum,
    without_tf32,
)
from torch_bridge import patch_transformers

pytestmark = pytest.mark.parametrize("family", FAMILIES)
TAKES_BACK_TOKENS = hasattr(Cache, "get_recurrent_states_to_keep")


@pytest.fixture(autouse=True)
def float32_accuracy():
    with without_tf32():
        yield


@pytest.fixture
def stock(family, device):
    return small_model(family, device)


@pytest.fixture
def patched(family, device):
    return patch_transformers(small_model(family, device))


def assert_same_training(patched, stock, device, **options):
    mask, results = left_padding(device), []
    with ops_called() as calls:
        for model in (patched, stock):
            logits = model(input_ids=tokens(device), attention_mask=mask, **options).logits
            results.append(logits[mask.bool()])
    assert [name for name, *_ in calls].count("chunk_gated_delta_rule") == 2
    assert_close(*results, OUTPUTS)
    got, wanted = map(gradients, (patched, stock), map(weighted_sum, results))
    assert_same_gradients(got, wanted)
    return got


def generate(model, device, **options):
    options = {"input_ids": tokens(device), "attention_mask": left_padding(device)} | options
    return model.generate(
        **options,
        max_new_tokens=6,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )


def assert_same_generation(got, wanted):
    assert torch.equal(got.sequences, wanted.sequences)
    assert_close(torch.stack(got.logits), torch.stack(wanted.logits), OUTPUTS)


def linear_caches(cache):
    return [cache.layers[0], cache.layers[2]]


def assert_same_cache(got, wanted):
    for ours, theirs in zip(linear_caches(got), linear_caches(wanted), strict=True):
        for name in ("conv_states", "recurrent_states"):
            x, y = getattr(ours, name)[0], getattr(theirs, name)[0]
            assert x.dtype == y.dtype
            assert_close(x, y, OUTPUTS, name)
        if hasattr(theirs, "get_seq_length"):
            assert ours.get_seq_length() == theirs.get_seq_length()


@pytest.mark.parametrize("use_cache", [False, True])
def test_logits_and_gradients_with_left_padding(patched, stock, device, use_cache):
    found = assert_same_training(patched, stock, device, use_cache=use_cache)
    own = {id(x) for layer in linear_layers(stock) for x in layer.parameters()}
    assert {name for name, x in stock.named_parameters() if id(x) in own} <= set(found)


def test_greedy_tokens_with_left_padding(patched, stock, device):
    assert_same_generation(generate(patched, device), generate(stock, device))


def feed(model, pieces, device, between=None, mask=None):
    """The logits of each piece, and the cache. `between` gets the cache between pieces."""
    cache = DynamicCache(config=model.config)
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    logits, seen = [], 0
    for piece in tokens(device, length=sum(pieces)).split(pieces, dim=1):
        seen += piece.shape[1]
        options = {keyword: cache, "attention_mask": None if mask is None else mask[:, :seen]}
        logits.append(model(piece, **options, use_cache=True).logits)
        if between:
            between(cache)
    return logits, cache


@torch.no_grad()
def test_pieces_give_the_same_logits_and_cache(patched, stock, device):
    pieces = [1, 1, LENGTH, 2, 1]  # The first are shorter than the convolution.
    (got, cache), (wanted, wanted_cache) = (feed(x, pieces, device) for x in (patched, stock))
    for x, y in zip(got, wanted, strict=True):
        assert_close(x, y, OUTPUTS)
    whole = stock(tokens(device, length=sum(pieces))).logits
    assert_close(torch.cat(got, dim=1), whole, OUTPUTS)
    assert_same_cache(cache, wanted_cache)


@pytest.mark.parametrize("implementation", ["xla", "triton"])  # Several ops for a step, or one.
@torch.no_grad()
def test_steps_in_place_keep_the_whole_cache_up_to_date(patched, stock, device, implementation):
    """A model that is given no positions takes them from the cache's count of tokens."""
    mask = torch.nn.functional.pad(left_padding(device), (0, 3), value=1)

    def switch(_):
        patch_transformers(patched, implementation=implementation)

    got, cache = feed(patched, [LENGTH, 1, 1, 1], device, switch, mask)
    wanted, wanted_cache = feed(stock, [LENGTH, 1, 1, 1], device, mask=mask)
    assert_close(torch.cat(got[1:]), torch.cat(wanted[1:]), OUTPUTS)
    assert_same_cache(cache, wanted_cache)


@pytest.mark.parametrize("states", ["conv_states", "recurrent_states"])
@torch.no_grad()
def test_a_lost_state_would_be_seen(patched, stock, device, states):
    def spoil(cache):
        for layer in linear_caches(cache):
            getattr(layer, states)[0].zero_()

    got, wanted = feed(patched, [LENGTH, 1], device, spoil)[0], feed(stock, [LENGTH, 1], device)[0]
    assert_close(got[0], wanted[0], OUTPUTS)
    with pytest.raises(AssertionError, match="error"):
        assert_close(got[1], wanted[1], 100 * OUTPUTS)


@pytest.mark.skipif(not TAKES_BACK_TOKENS, reason="this transformers cannot roll back a state")
def test_prompt_lookup_decoding(family, patched, stock, device):
    if family in (
        "qwen3_5",
        "kimi_linear",
    ):  # A CPU then takes drafts in one kernel, as a GPU does.
        patch_transformers(patched, implementation="triton")
    prompt = {"input_ids": tokens(device)[1:], "attention_mask": left_padding(device)[:1]}
    with mock.patch.object(Cache, "crop", autospec=True, side_effect=Cache.crop) as crop:
        got = generate(patched, device, **prompt, prompt_lookup_num_tokens=2)
    assert any(call.args[1] < 0 for call in crop.call_args_list), "no guess was taken back"
    assert_same_generation(got, generate(stock, device, **prompt, prompt_lookup_num_tokens=2))
    assert torch.equal(got.sequences, generate(stock, device, **prompt).sequences)


@pytest.mark.parametrize("order", ["patch first", "adapt first"])
def test_lora(family, stock, device, order):
    own = [x for layer in linear_layers(stock) for x in layer.modules()]
    names = [name for name, x in stock.named_modules() if type(x) is torch.nn.Linear and x in own]

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    steps = [patch_transformers, adapted][:: 1 if order == "patch first" else -1]
    patched, stock = steps[1](steps[0](small_model(family, device))), adapted(stock)
    found = assert_same_training(patched, stock, device)
    assert len(found) == 2 * len(names)
    assert_same_generation(generate(patched, device), generate(stock, device))


def test_device_map_with_offloaded_layers(stock, device, tmp_path):
    stock.save_pretrained(tmp_path / "model")
    layers = next(name for name, _ in stock.named_modules() if name.endswith(".layers"))
    places, path = {}, ""
    for step in [*layers.split("."), "0"]:  # Everything but the first layer stays in memory.
        for name, _ in stock.get_submodule(path.rstrip(".")).named_children():
            if name != step:
                places[path + name] = 0 if device == "cuda" else "cpu"
        path += step + "."
    model = type(stock).from_pretrained(
        tmp_path / "model",
        device_map=places | {f"{layers}.0": "disk"},
        offload_folder=tmp_path / "offloaded",
        use_kernels=False,  # On a GPU, they would be downloaded.
    )
    layer = linear_layers(patch_transformers(model))[0]
    assert all(x.is_meta for x in layer.parameters())
    with ops_called() as calls:
        got = generate(model, device)
    assert sum(name in ("gated_rmsnorm", "mixer_step") for name, *_ in calls) == 2 * 6
    assert_same_generation(got, generate(stock, device))
    assert layer.conv1d.weight.is_meta


def test_a_deep_copy_is_patched_and_has_its_own_parameters(family, stock, device):
    model = small_model(family, device)
    for layer in linear_layers(model):  # Hooks hold a bound method, which must follow the copy.
        accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.AlignDevicesHook(device))
    twin = copy.deepcopy(patch_transformers(model))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert_same_training(twin, stock, device)
    assert_same_generation(generate(twin, device), generate(stock, device))


@torch.no_grad()
def test_other_models_are_untouched(family, stock, device):
    before, classes = stock(tokens(device)).logits, [type(x) for x in stock.modules()]
    patched = patch_transformers(small_model(family, device))
    with ops_called() as calls:
        assert torch.equal(stock(tokens(device)).logits, before)
        assert torch.equal(small_model(family, device)(tokens(device)).logits, before)
    assert not calls
    assert [type(x) for x in stock.modules()] == classes
    assert list(patched.state_dict()) == list(stock.state_dict())
