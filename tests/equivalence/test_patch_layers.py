"""Patched layers: packing, the cache's corners, options and errors."""

import copy
import functools
import io
import subprocess
import sys
import weakref

import accelerate
import pytest
import torch
import transformers

from tests.support import assert_close
from tests.support.models import (
    BATCH,
    FAMILIES,
    LENGTH,
    OUTPUTS,
    SIZES,
    assert_same_gradients,
    gradients,
    hidden,
    left_padding,
    linear_layers,
    ops_called,
    small_model,
    tokens,
    weighted_sum,
    without_tf32,
)
from tests.support.packs import BOUNDS, layers, packing, separately
from tests.support.samples import samples
from torch_bridge import patch_transformers
from torch_bridge._ops import mixer_step

LAYOUTS = ["qwen3_5", "qwen3_next", "olmo_hybrid", "kimi_linear"]


@pytest.fixture(autouse=True)
def float32_accuracy():
    with without_tf32():
        yield


@pytest.mark.parametrize("name", ["cu_seq_lens_q", "seq_idx"])
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_equals_separate(family, name, device):
    (patched, stock, _), x = layers(family, device), hidden(device, batch=1)
    got, wanted = patched(x, **packing(name, BOUNDS, device)), separately(stock, x, BOUNDS)
    assert_close(got, wanted, OUTPUTS)
    assert_same_gradients(
        gradients(patched, weighted_sum(got)), gradients(stock, weighted_sum(wanted))
    )


@pytest.mark.parametrize("name", ["cu_seq_lens_q", "cu_seqlens", "seq_idx", "position_ids"])
@torch.no_grad()
def test_packing_in_several_rows(name, device):
    (patched, stock, _), x = layers(device=device), hidden(device)
    bounds = [0, 20, LENGTH, LENGTH + 1, 2 * LENGTH]
    got = patched(x, **packing(name, bounds, device, BATCH))
    assert_close(got, separately(stock, x, bounds), OUTPUTS)


@torch.no_grad()
def test_after_packing_a_cache_continues_the_last_document(device):
    (patched, stock, new_cache), x = layers(device=device), hidden(device, 1, LENGTH + 1)
    cache, packed = new_cache(), packing("seq_idx", BOUNDS, device)
    patched(x[:, :LENGTH], cache, **packed)
    with pytest.raises(ValueError, match=r"packed sequences.*holds earlier tokens"):
        patched(x[:, :LENGTH], cache, **packed)
    assert_close(patched(x[:, LENGTH:], cache), stock(x[:, BOUNDS[-2] :])[:, -1:], OUTPUTS)


@pytest.mark.parametrize("family", LAYOUTS)
@torch.no_grad()
def test_padding_is_skipped_wherever_it_is(family, device):
    (patched, stock, new_cache), x = layers(family, device), hidden(device, length=2 * LENGTH + 1)
    real = torch.rand(x.shape[:2], generator=torch.Generator().manual_seed(0)).to(device) < 0.6
    real[0, LENGTH:-3], real[:, -1], cache = False, True, new_cache()
    pieces = [slice(0, LENGTH), slice(LENGTH, -1), slice(-1, None)]
    got = torch.cat([patched(x[:, each], cache, real[:, each]) for each in pieces], dim=1)
    for row, kept in enumerate(real):
        assert_close(got[row, kept], stock(x[None, row, kept])[0], OUTPUTS)


@torch.no_grad()
def test_packing_with_a_mask(device):
    (patched, stock, _), x = layers(device=device), hidden(device, batch=1)
    real = torch.arange(LENGTH, device=device) % 7 != 3
    got = patched(x, None, real[None], **packing("cu_seq_lens_q", BOUNDS, device))
    bounds = [int(real[:bound].sum()) for bound in BOUNDS]
    assert_close(got[:, real], separately(stock, x[:, real], bounds), OUTPUTS)


def test_a_forward_that_a_trainer_put_on_the_class_is_not_overridden(monkeypatch):
    patched, stock, _ = layers()
    theirs = functools.wraps(type(stock).forward)(lambda self, x, cu_seqlens=None: x)
    monkeypatch.setattr(type(stock), "forward", theirs)
    with pytest.raises(ValueError, match="something else has replaced"):
        patch_transformers(stock)
    with pytest.raises(RuntimeError, match=r"replaced Qwen3_5GatedDeltaNet\.forward since"):
        patched(hidden())


def test_gradients_pass_through_the_cache(device):
    (patched, stock, new_cache), x = layers(device=device), hidden(device, length=2 * LENGTH)
    cache = new_cache()
    got = torch.cat([patched(piece, cache) for piece in x.split(LENGTH, dim=1)], dim=1)
    assert_same_gradients(
        gradients(patched, weighted_sum(got)), gradients(stock, weighted_sum(stock(x)))
    )


@torch.no_grad()
def test_a_recording_cache_with_fewer_tokens_than_taps(device):
    (patched, stock, new_cache), x = layers(device=device), hidden(device, length=4)
    cache = new_cache()
    cache.activate_past_recording()
    got = [patched(piece, cache) for piece in x.split([1, 1, 0, 2], dim=1)]
    assert_close(torch.cat(got, dim=1), stock(x), OUTPUTS)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_decoding_updates_the_state_where_it_lies(mode, device):
    patched, stock, new_cache = layers(device=device, implementation="xla")
    x = hidden(device, length=LENGTH + 2)
    with mode():
        cache = new_cache()
        patched(x[:, :LENGTH], cache)
        with ops_called() as calls:
            got = [patched(step, cache) for step in x[:, LENGTH:].split(1, dim=1)]
        assert_close(torch.cat(got, dim=1), stock(x)[:, LENGTH:], OUTPUTS)
    (q, *_), options = next(call for name, *call in calls if name.startswith("recurrent"))
    assert options["initial_state"] is cache.layers[-1].recurrent_states[0]
    assert options["state_indices"] is not None
    assert q.shape[2] == SIZES["num_k_heads"]


@pytest.mark.parametrize("family", LAYOUTS)
@torch.no_grad()
def test_a_decode_step_is_one_kernel_between_the_projections(family, device):
    patched, stock, new_cache = layers(family, device, implementation="triton")
    x, cache = hidden(device, length=LENGTH + 3), new_cache()
    stock(x[:, :LENGTH], cache)
    real = torch.tensor([[1, 1, 1], [1, 0, 1]], device=device).bool()
    with ops_called() as calls:
        got = [patched(x[:, LENGTH + i, None], cache, real[:, i, None]) for i in range(3)]
    assert [name for name, *_ in calls].count("mixer_step") == 3
    assert not {name for name, *_ in calls} - {"mixer_step", "apply_padding_mask", "snapshot"}
    for row, kept in enumerate(real):
        own = torch.cat([x[row, :LENGTH], x[row, LENGTH:][kept]])[None]
        assert_close(torch.cat(got, dim=1)[row, kept], stock(own)[0, LENGTH:], OUTPUTS)


@pytest.mark.parametrize("implementation", ["triton", "xla"])
@torch.no_grad()
def test_a_step_moves_all_of_the_cached_window_along(device, implementation):
    (x, *others, window, state), _ = samples(device, batch=2, length=2)["_mixer_step"][0]
    window = torch.cat([2 * window[:, :1], window], dim=1)
    step = functools.partial(mixer_step, x, *others, implementation=implementation)
    y, moved, _ = step(window.mT, state, channels_first=True)
    assert torch.equal(moved.mT, torch.cat([window[:, 2:], x], dim=1))
    assert_close(y, step(window[:, 1:], state)[0], OUTPUTS)


@torch.no_grad()
def test_a_prefill_frees_its_projection_before_the_norm(device):
    patched, projections, are_held = layers(device=device)[0], [], []
    patched.in_proj_qkv.register_forward_hook(lambda *x: projections.append(weakref.ref(x[-1])))
    patched.norm.register_forward_pre_hook(lambda *_: are_held.append(projections[0]() is not None))
    patched(hidden(device))
    assert are_held == [False]


@torch.no_grad()
def test_a_decode_step_compiles_to_one_graph(device):
    (patched, stock, new_cache), x = layers(device=device), hidden(device, length=LENGTH + 2)
    cache = new_cache()
    patched(x[:, :LENGTH], cache)
    step = torch.compile(lambda x: patched(x, cache), fullgraph=True, backend="aot_eager")
    got = [step(token) for token in x[:, LENGTH:].split(1, dim=1)]
    assert_close(torch.cat(got, dim=1), stock(x)[:, LENGTH:], OUTPUTS)


@pytest.mark.gpu
@torch.no_grad()
def test_a_decode_step_replays_in_a_cuda_graph():
    (patched, stock, new_cache), x = layers(device="cuda"), hidden("cuda", length=LENGTH + 4)
    cache, token = new_cache(), x[:, LENGTH : LENGTH + 1].clone()
    patched(x[:, :LENGTH], cache)
    got, graph = [patched(token, cache)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = patched(token, cache)
    for following in x[:, LENGTH + 1 :].split(1, dim=1):
        token.copy_(following)
        graph.replay()
        got.append(y.clone())
    assert_close(torch.cat(got, dim=1), stock(x)[:, LENGTH:], OUTPUTS)


@pytest.mark.parametrize(
    "options",
    [{"cache_implementation": "static"}, {"num_beams": 2}],
    ids=["static cache", "beam search"],
)
def test_other_ways_to_generate(options, device):
    stock = small_model("qwen3_5", device)
    prompt = tokens(device, batch=BATCH // options.get("num_beams", 1))
    got, wanted = (
        model.generate(prompt, max_new_tokens=6, do_sample=False, **options)
        for model in (patch_transformers(copy.deepcopy(stock)), stock)
    )
    assert torch.equal(got, wanted)


def test_gradient_checkpointing(device):
    stock = small_model("qwen3_5", device).train()
    patched = patch_transformers(copy.deepcopy(stock))
    patched.gradient_checkpointing_enable()
    got, wanted = (
        gradients(model, weighted_sum(model(tokens(device), use_cache=False).logits))
        for model in (patched, stock)
    )
    assert_same_gradients(got, wanted)


@torch.no_grad()
def test_bfloat16_is_as_close_to_float32_as_transformers_is(device):
    patched, stock, new_cache = layers(device=device)
    x, results = hidden(device, length=LENGTH + 1).bfloat16(), []
    for layer in (patched.bfloat16(), stock.bfloat16()):
        cache = new_cache()
        results.append(torch.cat([layer(piece, cache) for piece in x.split(LENGTH, 1)], dim=1))
        assert cache.layers[-1].conv_states[0].dtype == results[-1].dtype == torch.bfloat16
    exact = stock.float()(x.float())
    ours, theirs = ((y - exact).norm() for y in results)
    assert ours <= 1.25 * theirs


@pytest.mark.parametrize("name", ["xla", "triton", "mosaic"])
def test_the_implementation_goes_to_each_op_that_has_it(name):
    patched, _, new_cache = layers(device="meta", implementation="xla")
    patch_transformers(patched, implementation=name)
    cache = new_cache()
    with ops_called() as calls:
        patched(hidden("meta"), cache, left_padding("meta"))
        patched(hidden("meta", length=1), cache)
    found = {(op, options.get("implementation")) for op, _, options in calls if op != "snapshot"}
    others = "causal_conv1d_split gdn_gates gated_rmsnorm"
    assert found == {("chunk_gated_delta_rule", name)} | {
        (op, None if name == "mosaic" else name)
        for op in [*others.split(), "recurrent_gated_delta_rule"]
    }


@torch.no_grad()
def test_a_patched_layer_survives_pickling_and_the_removal_of_hooks():
    stock = layers()[1]
    layer = copy.deepcopy(stock)
    accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.ModelHook())
    accelerate.hooks.remove_hook_from_module(layer)  # It leaves the old `forward` on the instance.
    patched, file = patch_transformers(copy.deepcopy(stock)), io.BytesIO()
    torch.save(patched, file)
    file.seek(0)
    for each in (torch.load(file, weights_only=False), patch_transformers(layer)):
        with ops_called() as calls:
            assert_close(each(hidden()), stock(hidden()), OUTPUTS)
        assert len(calls) == 4
        assert isinstance(each, type(stock))


def test_a_model_without_such_layers_raises():
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    with pytest.raises(ValueError, match="got a llama model with none"):
        patch_transformers(transformers.LlamaForCausalLM(config))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        patch_transformers("Qwen/Qwen3.5-0.8B")
    with pytest.raises(ValueError, match="implementation must be one of"):
        patch_transformers(small_model("qwen3_5"), implementation="cuda")


@pytest.mark.parametrize(
    ("part", "attribute", "value", "message"),
    [
        ("", "activation", "gelu", "the activation 'silu', got 'gelu'"),
        ("norm", "activation", "relu", "gate activation 'silu' or 'sigmoid', got 'relu'"),
        ("", "conv_kernel_size", 9, "from 2 to 8 convolution taps, got 9"),
        ("", "forward", lambda x: x, "transformers' own forward"),
    ],
)
def test_a_layer_that_cannot_be_served_leaves_the_model_as_it_was(part, attribute, value, message):
    model = small_model("qwen3_5")
    setattr(linear_layers(model)[1].get_submodule(part), attribute, value)
    classes = [type(x) for x in model.modules()]
    with pytest.raises(ValueError, match=rf"model\.layers\.2\.linear_attn must .*{message}"):
        patch_transformers(model)
    assert [type(x) for x in model.modules()] == classes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cu_seq_lens_q": torch.tensor([[0, LENGTH]])}, r"cu_seq_lens_q must have shape \[N\+1\]"),
        ({"cu_seq_lens_q": torch.tensor([0, 41, 68, 71])}, "between 0 and T=70, got 71"),
        ({"seq_idx": torch.zeros(1, 3)}, r"seq_idx must have shape \[B=1, T=70\]"),
    ],
)
def test_bad_packing_raises(options, message):
    with pytest.raises(ValueError, match=message):
        layers()[0](hidden(batch=1), **options)


def test_importing_the_bridge_imports_neither_transformers_nor_fla():
    program = "import sys, torch_bridge; sys.exit(bool({'transformers', 'fla'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
