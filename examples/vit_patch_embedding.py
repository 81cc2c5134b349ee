"""Replaces a pretrained vision transformer's patch embedding, and compares its features.

    pip install ".[transformers]"
    python examples/vit_patch_embedding.py facebook/dinov2-small
    python examples/vit_patch_embedding.py path/to/checkpoint --precision tf32

It serves transformers' ViT and DINOv2.
"""

import argparse
import copy
import sys
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import torch_bridge

# Against the model in float32. TF32 keeps 11 bits of each operand.
TOLERANCES = {"tf32": 5e-3, "tf32x3": 1e-4, "float32": 1e-4}


class FusedPatchEmbeddings(nn.Module):
    """Holds the model's own convolution under its old name, so checkpoints stay as they are."""

    def __init__(self, projection: nn.Conv2d, precision: Any) -> None:
        super().__init__()
        self.projection, self.precision = projection, precision
        self.patch_size = projection.kernel_size  # The model reads it for other image sizes.

    def forward(self, pixel_values: Tensor, **_: Any) -> Tensor:
        weight, bias = self.projection.weight, self.projection.bias
        return torch_bridge.patch_embed(pixel_values, weight, bias, precision=self.precision)


def replace_patch_embedding(model: Any, precision: str) -> None:
    try:
        projection = model.embeddings.patch_embeddings.projection
    except AttributeError:
        raise ValueError(
            f"{type(model).__name__} has no embeddings.patch_embeddings.projection"
        ) from None
    if projection.stride != projection.kernel_size or any(projection.padding):
        raise ValueError(f"the patches must not overlap or be padded, got {projection}")
    model.embeddings.patch_embeddings = FusedPatchEmbeddings(projection, precision)


def feature_error(name: str, precision: str, side: int | None = None) -> float:
    """The relative change in the last layer's features, for a random image of `side`² pixels."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).to(device)
    fused = copy.deepcopy(model)
    replace_patch_embedding(fused, precision)
    side = side or model.config.image_size
    images = torch.randn(1, model.config.num_channels, side, side, device=device)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ours, theirs = fused(images).last_hidden_state, model(images).last_hidden_state
    return float((ours - theirs).norm() / theirs.norm())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--precision", choices=TOLERANCES, default="tf32x3")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    try:
        error = feature_error(arguments.model, arguments.precision)
    except (OSError, ValueError) as problem:
        parser.error(str(problem))
    tolerance = TOLERANCES[arguments.precision]
    print(f"The features differ by {error:.1e} of their size; the tolerance is {tolerance:.0e}.")
    return int(not error <= tolerance)


if __name__ == "__main__":
    sys.exit(main())
