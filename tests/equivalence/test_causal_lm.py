"""`CausalLM` against transformers, through checkpoints that each of them writes."""

import copy
import functools
import json

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open

from q7x2_jax.models import CausalLM, _saving
from tests.support import assert_close
from tests.support.causal_lm import (
    DENSE,
    EXPERTS,
    FULL,
    IDS,
    KIMI,
    LINEAR,
    MIXED,
    OLMO,
    YARN,
    edit,
    loss_and_gradients,
    make_model,
    states_during,
    with_layers,
)
from tests.support.models import GRADIENTS, OUTPUTS, VISION

# By name, the prefix of transformers' classes, and the config.
MODELS = {
    "dense": (
        "Qwen3_5",
        with_layers(DENSE, LINEAR, FULL, LINEAR, FULL, FULL) | {"pad_token_id": 3},
    ),
    "experts": ("Qwen3_5Moe", DENSE | EXPERTS),
    "next": ("Qwen3Next", MIXED | {"norm_topk_prob": False, "tie_word_embeddings": True}),
    "kimi": ("KimiLinear", KIMI),
    "olmo": ("OlmoHybrid", OLMO),
    "olmo with yarn": ("OlmoHybrid", OLMO | {"rope_parameters": YARN | {"rope_theta": 50.0}}),
    "yarn": ("Qwen3_5", DENSE | {"rope_parameters": DENSE["rope_parameters"] | YARN}),
    "multimodal": ("Qwen3_5", DENSE | {"tie_word_embeddings": True}),
    "multimodal experts": ("Qwen3_5Moe", DENSE | EXPERTS),
}
TEXT_MODELS = ["dense", "experts", "next", "kimi", "olmo"]


@pytest.fixture(autouse=True)
def float32_matmuls():
    with jax.default_matmul_precision("float32"):
        yield


@functools.cache
@torch.no_grad()
def their_model(name):
    prefix, values = MODELS[name]
    values = {key: copy.deepcopy(x) for key, x in values.items() if key != "model_type"}
    config_class = getattr(transformers, prefix + "Text" * ("3_5" in prefix) + "Config")
    config, kind = config_class(**values), "ForCausalLM"
    if "multimodal" in name:
        tied = config.tie_word_embeddings
        config, kind = (
            getattr(transformers, f"{prefix}Config")(
                text_config=config, vision_config=VISION, tie_word_embeddings=tied
            ),
            "ForConditionalGeneration",
        )
    model = getattr(transformers, prefix + kind)(config).eval()
    generator = torch.Generator().manual_seed(0)
    for key, x in model.state_dict().items():
        x.normal_(-5 * ("dt_bias" in key), 0.25, generator=generator)
    return model


@pytest.fixture
def both(name, tmp_path):
    their_model(name).save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    assert len(list(tmp_path.glob("theirs/*.safetensors"))) > 2
    return CausalLM.from_pretrained(tmp_path / "theirs"), their_model(name)


def read_back(model, folder):
    model.save_pretrained(folder)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return theirs


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_logits_and_the_checkpoint_that_we_write(both, tmp_path):
    (ours, theirs), ids = both, torch.tensor(IDS).long()
    wanted = theirs(ids).logits
    logits, cache = ours(IDS)
    assert cache is None
    assert_close(logits, wanted, OUTPUTS)
    torch.testing.assert_close(read_back(ours, tmp_path / "ours")(ids).logits, wanted)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_the_loss_and_its_gradients(both, tmp_path):
    (ours, theirs), labels = both, np.where(IDS % 5 == 0, -100, IDS[::-1])
    wanted = theirs(torch.tensor(IDS).long(), labels=torch.tensor(labels).long()).loss
    names, parameters = zip(*theirs.named_parameters(), strict=True)
    exact = torch.autograd.grad(wanted, parameters)
    loss, gradients = loss_and_gradients(ours, IDS, labels)
    assert_close(loss, wanted, 1e-5)
    found = dict(read_back(gradients, tmp_path / "gradients").named_parameters())
    for key, gradient in zip(names, exact, strict=True):
        assert gradient.any()
        assert_close(found[key], gradient, GRADIENTS, key)


RIGHT_PADDED = np.arange(IDS.shape[1]) < np.array([[24], [17], [9], [2]])
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def their_results(model, **options):
    ids, real = torch.tensor(IDS).long(), torch.tensor(RIGHT_PADDED)
    return model(ids, attention_mask=real.long(), labels=ids.where(real, -100), **options)


@pytest.mark.parametrize("name", TEXT_MODELS)
@torch.no_grad()
def test_hidden_states_log_probs_and_the_routers_loss(name, tmp_path):
    their_model(name).save_pretrained(tmp_path)
    if has_experts := name not in ("dense", "olmo"):
        edit(tmp_path / "config.json", **BALANCED)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    ours, mask, chosen = CausalLM.from_pretrained(tmp_path), RIGHT_PADDED, []
    for router in (x.mlp.gate for x in theirs.model.layers if hasattr(x.mlp, "gate")):
        router.register_forward_hook(lambda _, __, results: chosen.append(results[-1]))
    wanted = their_results(theirs, output_hidden_states=True)
    hidden, _ = ours.hidden_states(IDS, attention_mask=mask)
    assert_close(hidden[mask], wanted.hidden_states[-1][mask], OUTPUTS)
    scores = np.take_along_axis(wanted.logits.log_softmax(2).numpy()[:, :-1], IDS[:, 1:, None], 2)
    found = ours.log_probs(IDS, attention_mask=mask)
    assert_close(found[:, 1:], scores[..., 0] * mask[:, 1:], OUTPUTS)
    if not has_experts:
        return
    assert_close(ours.loss(IDS, attention_mask=mask), wanted.loss, 1e-5)
    loads = [x[mask.ravel()].flatten().bincount(minlength=4).tolist() for x in chosen]
    assert ours.expert_loads(IDS, attention_mask=mask).tolist() == loads


def test_the_gradients_with_the_routers_loss(tmp_path):
    config = with_layers(DENSE | EXPERTS, FULL, FULL, FULL) | {"model_type": "qwen3_5_moe_text"}
    ours = make_model(config | BALANCED)
    theirs = read_back(ours, tmp_path / "model")
    wanted = their_results(theirs)
    assert wanted.aux_loss > 1
    loss, gradients = loss_and_gradients(ours, IDS, attention_mask=RIGHT_PADDED)
    assert_close(loss, wanted.loss, 1e-5)
    wanted.loss.backward()
    found = dict(read_back(gradients, tmp_path / "gradients").named_parameters())
    for key, x in theirs.named_parameters():
        assert_close(found[key], x.grad, GRADIENTS, key)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_greedy_tokens_after_left_padding(both):
    (ours, theirs), mask = both, np.arange(IDS.shape[1]) >= np.array([[0], [7], [13], [22]])
    found = np.asarray(ours.generate(IDS, attention_mask=mask, max_new_tokens=12))
    assert len(np.unique(found)) > 8
    for row, real, tokens in zip(IDS, mask, found, strict=True):
        prompt = torch.tensor(row[real]).long()[None]
        wanted = theirs.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False
        )
        assert tokens.tolist() == wanted[0, -12:].tolist()


@pytest.mark.parametrize("apart", [False, True])
def test_experts_are_read_whether_stored_together_or_apart(apart, tmp_path):
    from safetensors.torch import save_file

    theirs, arrays = their_model("experts"), {}
    for key, x in theirs.state_dict().items():
        stem, _, last = key.rpartition(".")
        if not (apart and stem.endswith("experts")):
            arrays[key] = x
            continue
        kinds = last.removesuffix("_proj").split("_")
        for i, expert in enumerate(x):
            for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                arrays[f"{stem}.{i}.{kind}_proj.weight"] = part.clone()
    save_file(arrays, tmp_path / "model.safetensors")
    theirs.config.save_pretrained(tmp_path)
    wanted = theirs(torch.tensor(IDS).long()).logits
    assert_close(CausalLM.from_pretrained(tmp_path)(IDS)[0], wanted, OUTPUTS)


def test_olmos_own_names_and_unequal_convolutions_are_read(tmp_path):
    from safetensors.torch import save_file

    theirs, arrays = their_model("olmo"), {}
    for key, x in theirs.state_dict().items():
        key = key.replace("0.input_layernorm", "0.attention_layer_norm")
        key = key.replace("0.post_attention_layernorm", "0.feedforward_layer_norm")
        parts = (
            zip(["q_", "k_", "v_"], x.split([40, 40, 16]), strict=True)
            if "conv1d" in key
            else [("", x)]
        )
        arrays |= {key.replace("conv1d", f"{name}conv1d"): part.clone() for name, part in parts}
    save_file(arrays, tmp_path / "model.safetensors")
    theirs.config.save_pretrained(tmp_path)
    wanted = theirs(torch.tensor(IDS).long()).logits
    assert_close(CausalLM.from_pretrained(tmp_path)(IDS)[0], wanted, OUTPUTS)


@torch.no_grad()
def test_a_checkpoint_in_bfloat16_with_some_float32_keeps_its_bits(tmp_path):
    theirs = copy.deepcopy(their_model("multimodal")).bfloat16()
    for key, x in theirs.named_parameters():
        if "A_log" in key:
            x.data = x.float() + 1e-4
    theirs.save_pretrained(tmp_path / "theirs")
    ours = CausalLM.from_pretrained(tmp_path / "theirs")
    logits, _ = ours(IDS)
    assert logits.dtype == "bfloat16"
    wanted = copy.deepcopy(theirs).float()(torch.tensor(IDS).long()).logits
    assert_close(logits, wanted, 5e-2)

    ours.save_pretrained(tmp_path / "ours")
    assert json.loads((tmp_path / "ours/config.json").read_text())["dtype"] == "bfloat16"
    with safe_open(tmp_path / "ours/model.safetensors", "pt") as file:
        for key, x in theirs.model.language_model.state_dict().items():
            torch.testing.assert_close(file.get_tensor(f"model.{key}"), x, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["multimodal"])
def test_saving_over_a_vision_tower_is_refused(both, tmp_path):
    before = {x: x.read_bytes() for x in (tmp_path / "theirs").iterdir()}
    with pytest.raises(ValueError, match=r"would lose the arrays there .* model\.visual\."):
        both[0].save_pretrained(tmp_path / "theirs")
    assert before == {x: x.read_bytes() for x in (tmp_path / "theirs").iterdir()}


@pytest.mark.parametrize("changes", [{}, {"rms_norm_eps": 0.5}], ids=["same config", "another"])
@pytest.mark.parametrize("shard", [2**30, 30_000], ids=["single", "shards"])
def test_transformers_loads_no_mix_from_a_killed_save(changes, shard, tmp_path, monkeypatch):
    """It gets an error only while the config and the weights are both being replaced."""
    monkeypatch.setattr(_saving, "_LARGEST_SHARD", shard)
    config, seen = with_layers(DENSE, FULL), []
    old, new = make_model(config), jax.tree.map(np.negative, make_model(config | changes))
    old.save_pretrained(folder := tmp_path / "model")
    for state in states_during(new.save_pretrained, folder, tmp_path / "states", monkeypatch):
        try:
            theirs = transformers.Qwen3_5ForCausalLM.from_pretrained(state)
        except OSError:
            assert changes and "has not finished" in (state / "config.json").read_text()
            continue
        seen.append(np.array_equal(theirs.lm_head.weight.detach(), new.head.get_value()))
        wanted = new if seen[-1] else old
        assert theirs.config.rms_norm_eps == wanted.config["rms_norm_eps"]
        embedding = theirs.model.embed_tokens.weight.detach()
        np.testing.assert_array_equal(embedding, wanted.embedding.get_value())
    assert seen == sorted(seen) and not seen[0] and seen[-1]


@torch.no_grad()
def test_a_tied_config_with_a_head_of_its_own(tmp_path):
    their_model("experts").save_pretrained(tmp_path)
    edit(tmp_path / "config.json", tie_word_embeddings=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    wanted = theirs(torch.tensor(IDS).long()).logits
    assert_close(CausalLM.from_pretrained(tmp_path)(IDS)[0], wanted, OUTPUTS)
