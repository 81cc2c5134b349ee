import huggingface_hub
import pytest
import torch
import transformers

from examples import vit_patch_embedding as example

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_dinov2_keeps_its_features():
    try:
        files = ["config.json", "model.safetensors"]
        folder = huggingface_hub.snapshot_download("facebook/dinov2-small", allow_patterns=files)
    except Exception as error:  # Each version of the client has its own for a network that fails.
        pytest.skip(f"needs the Hugging Face hub: {type(error).__name__}")
    torch.manual_seed(0)
    assert example.feature_error(folder, "tf32x3", side=70) < 1e-4


def test_a_vit_from_a_folder(tmp_path, monkeypatch, capsys):
    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, **TINY))
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["example", str(tmp_path), "--precision", "tf32"])
    assert example.main() == 0
    assert float(capsys.readouterr().out.split()[4]) > 1e-5  # The rounding shows.
    keys = list(model.state_dict())
    example.replace_patch_embedding(model, "tf32")
    assert list(model.state_dict()) == keys


def test_a_model_without_patches_is_refused():
    with pytest.raises(ValueError, match="Linear has no embeddings"):
        example.replace_patch_embedding(torch.nn.Linear(1, 1), "tf32")
