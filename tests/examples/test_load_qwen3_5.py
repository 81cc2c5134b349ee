import re

import pytest
import torch
import transformers

from examples import load_qwen3_5 as example

TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}


def save(model, folder, **options):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("dt_bias"):
                parameter.fill_(-6)
            elif re.search(r"linear_attn\.(in_proj|out_proj|conv1d)", name):
                parameter.mul_(10)
    model.save_pretrained(folder, **options)
    return str(folder)


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**TEXT))
    return save(model, tmp_path_factory.mktemp("text"))


def assert_agreement(output):
    errors = dict(re.findall(r"(\w+): relative error (\S+)", output))
    assert errors.keys() == {"prefill", "decoding"}
    assert all(0 < float(error) < 1e-4 for error in errors.values())


def test_a_text_model_in_a_folder(text_model, capsys):
    example.main([text_model, "--layer", "2"])
    assert_agreement(capsys.readouterr().out)


def test_a_multimodal_model_in_bfloat16_shards_by_its_hub_name(tmp_path, monkeypatch, capsys):
    torch.manual_seed(0)
    config = transformers.Qwen3_5Config(text_config=TEXT, vision_config=VISION)
    model = transformers.Qwen3_5ForConditionalGeneration(config).bfloat16()
    hub = {"test/tiny": save(model, tmp_path, max_shard_size="10KB")}
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    monkeypatch.setattr(example, "snapshot_download", lambda name, **_: hub[name])
    example.main(["test/tiny"])
    assert_agreement(capsys.readouterr().out)


def test_a_layer_that_loses_its_cache_is_reported(text_model, monkeypatch):
    advance = example.advance
    monkeypatch.setattr(example, "advance", lambda m, x, _: advance(m, x, m.init_cache(1)))
    with pytest.raises(SystemExit, match="The layers differ"):
        example.main([text_model])


def test_a_layer_of_another_kind(text_model):
    with pytest.raises(SystemExit, match="no safetensors of a linear-attention layer 1"):
        example.main([text_model, "--layer", "1"])


def test_a_missing_folder(tmp_path):
    with pytest.raises(SystemExit, match="is neither a folder nor a hub name"):
        example.main([str(tmp_path / "missing")])
