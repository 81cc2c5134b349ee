"""Loads a layer of a Qwen3.5 checkpoint into Flax, and compares it with transformers' layer.

    pip install ".[flax,transformers]"
    python examples/load_qwen3_5.py Qwen/Qwen3.5-0.8B
    python examples/load_qwen3_5.py path/to/checkpoint --layer 4

`load_layer` is all that a JAX program needs: it reads that one layer's arrays, and uses no torch.
"""

import argparse
import json
import sys
from pathlib import Path

import jax
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open

from q7x2_jax.nn import GatedDeltaNet, GatedDeltaNetCache

TOLERANCE = 1e-4
PROMPT_TOKENS, DECODED_TOKENS = 96, 4


def find_checkpoint(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise ValueError(f"{name!r} is neither a folder nor a hub name such as Qwen/Qwen3.5-0.8B")
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


def load_layer(folder: Path, index: int) -> GatedDeltaNet:
    config = json.loads((folder / "config.json").read_bytes())
    weights, marker = {}, f"layers.{index}.linear_attn."
    for path in folder.glob("*.safetensors"):
        with safe_open(path, framework="flax") as file:
            for name in file.keys():  # noqa: SIM118 (the file is not iterable)
                if marker in name:
                    weights[name.partition(marker)[2]] = file.get_tensor(name)
    if not weights:
        raise ValueError(f"{folder} has no safetensors of a linear-attention layer {index}")
    return GatedDeltaNet.from_transformers(config, weights)


def run_transformers(folder: Path, index: int) -> tuple[np.ndarray, np.ndarray]:
    """What the layer takes and gives while the whole model reads some random tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    seen = []

    def record(module: torch.nn.Module, args: tuple, kwargs: dict, output: torch.Tensor) -> None:
        seen.extend([args[0] if args else kwargs["hidden_states"], output])

    model.model.layers[index].linear_attn.register_forward_hook(record, with_kwargs=True)
    shape = 1, PROMPT_TOKENS + DECODED_TOKENS
    tokens = np.random.default_rng(0).integers(0, model.config.get_text_config().vocab_size, shape)
    with torch.no_grad():
        model.model(torch.tensor(tokens), use_cache=False)
    return seen[0].numpy(), seen[1].numpy()


@jax.jit
def advance(
    layer: GatedDeltaNet, x: jax.Array, cache: GatedDeltaNetCache
) -> tuple[jax.Array, GatedDeltaNetCache | None]:
    return layer(x, cache=cache)


def compare(folder: Path, index: int) -> dict[str, float]:
    """The relative errors of a prefill and of the decoding steps after it."""
    layer = load_layer(folder, index)
    x, wanted = run_transformers(folder, index)
    cache, outputs = layer.init_cache(1), []
    with jax.default_matmul_precision("float32"):  # A GPU would use TF32.
        for piece in np.split(x, range(PROMPT_TOKENS, x.shape[1]), axis=1):
            y, cache = advance(layer, piece, cache)
            outputs.append(y)
    error = np.concatenate(outputs, axis=1) - wanted
    parts = {"prefill": np.s_[:, :PROMPT_TOKENS], "decoding": np.s_[:, PROMPT_TOKENS:]}
    return {
        name: float(np.linalg.norm(error[part]) / np.linalg.norm(wanted[part]))
        for name, part in parts.items()
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--layer", type=int, default=0, help="a linear-attention layer's index")
    arguments = parser.parse_args(argv)
    try:
        errors = compare(find_checkpoint(arguments.checkpoint), arguments.layer)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    for name, value in errors.items():
        print(f"{name}: relative error {value:.1e}")
    if not all(value <= TOLERANCE for value in errors.values()):
        sys.exit(f"The layers differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
