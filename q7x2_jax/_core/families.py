"""The model families of transformers that have Gated DeltaNet layers, one row for each."""

from dataclasses import dataclass
from typing import Any, Literal

Layout = Literal["qwen3_5", "qwen3_next", "olmo_hybrid"]


@dataclass(frozen=True)
class Family:
    """What sets a family apart.

    Attributes:
        layout: The family that first named and arranged the layer's weights in this way.
        defaults: What the model uses for a key that its `config.json` leaves out.
        eps: The epsilon of the layer's gated norm, if it does not follow `rms_norm_eps`.
    """

    layout: Layout
    defaults: dict[str, Any]
    eps: float | None = None


_QWEN4 = {"head_dim": 256, "use_qk_norm": True, "attn_output_gate": True}
_QWEN3 = _QWEN4 | {"partial_rotary_factor": 0.25}
_LARA = {"head_dim": 128, "use_qk_norm": True, "tie_word_embeddings": True}
_OLMO = {"use_qk_norm": True, "linear_allow_neg_eigval": True}

FAMILIES = {
    "lara_mini": Family("qwen3_5", _LARA),
    "olmo_hybrid": Family("olmo_hybrid", _OLMO, eps=1e-5),
    "qwen3_5": Family("qwen3_5", _QWEN3),
    "qwen3_5_moe": Family("qwen3_5", _QWEN3),
    "qwen3_next": Family("qwen3_next", _QWEN3),
    "qwen4": Family("qwen3_5", _QWEN4),
    "qwen4_exp": Family("qwen3_5", _QWEN4),
    "qwen4_moe": Family("qwen3_5", _QWEN4),
}
"""Each key is a `model_type` without `_text`, and a folder of `transformers.models`."""


def family_name(model_type: Any) -> str:
    """Returns the name that a multimodal model and its text model share, or "" for a non-string."""
    return model_type.removesuffix("_text") if isinstance(model_type, str) else ""
