"""The model families of transformers that have layers on the delta rule, one row for each."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from q7x2_jax._core.configs import kimi, linear, olmo, qwen3
from q7x2_jax._core.configs.config import Config
from q7x2_jax._core.configs.stack import Attention, LinearAttention, Stack

Layout = Literal[
    "qwen3_5", "qwen3_next", "olmo_hybrid", "kimi_linear", "glm5_next", "bailing_hybrid"
]


class DecoderReader(NamedTuple):
    """For a family that `CausalLM` runs.

    Attributes:
        model_type: transformers' for the text model, and so is `architecture`.
        fixed: Keys that may be absent or null, or have just this value.
        attention: Without one, estimates guess the decoder, since they take more of its variants.
        norm_offset: A norm scales by this plus its weight.
        eps: The default of `rms_norm_eps`.
        token_ids: transformers' defaults, which hold if the vocabulary has them.
    """

    model_type: str
    architecture: str
    stack: Callable[[Config], Stack]
    rope_base: Callable[[Config], float]
    fixed: Mapping[str, Any]
    attention: Callable[[Config], Attention] | None = None
    norm_offset: float = 0.0
    eps: float = 1e-6
    token_ids: Mapping[str, int] = {}


class Family(NamedTuple):
    """What sets a family apart.

    Attributes:
        layout: The family that first named and arranged the layer's weights in this way.
        read_layer: Reads its linear-attention layer.
        decoder: Reads the rest. Without one, an estimate guesses that.
        activations: The values of `hidden_act` with which the layer's convolution has a SiLU.
    """

    layout: Layout
    read_layer: Callable[[Config], LinearAttention]
    decoder: DecoderReader | None = None
    activations: tuple[str, ...] = ("silu", "swish")


_qwen3 = partial(
    DecoderReader,
    stack=qwen3.read_stack,
    rope_base=qwen3.read_rope_base,
    fixed=qwen3.FIXED,
    attention=qwen3.read_attention,
    norm_offset=1.0,
)
_KIMI = DecoderReader(
    "kimi_linear",
    "KimiLinearForCausalLM",
    kimi.read_stack,
    lambda _: 0,
    kimi.FIXED,
    eps=1e-5,
    token_ids={"pad_token_id": 163839, "bos_token_id": 163584, "eos_token_id": 163586},
)
_OLMO = DecoderReader(
    "olmo_hybrid",
    "OlmoHybridForCausalLM",
    olmo.read_stack,
    olmo.read_rope_base,
    olmo.FIXED,
    token_ids={"pad_token_id": 100277, "eos_token_id": 100257},
)

FAMILIES = {
    "bailing_hybrid": Family("bailing_hybrid", linear.ling),
    "glm5_next": Family("glm5_next", linear.glm),
    # Kimi K3's "situ" is for its MLPs alone.
    "kimi_linear": Family("kimi_linear", linear.kimi, _KIMI, activations=("silu", "swish", "situ")),
    "lara_mini": Family("qwen3_5", partial(linear.qwen, key_heads=8)),
    "olmo_hybrid": Family("olmo_hybrid", linear.olmo, _OLMO),
    "qwen3_5": Family("qwen3_5", linear.qwen, _qwen3("qwen3_5_text", "Qwen3_5ForCausalLM")),
    "qwen3_5_moe": Family(
        "qwen3_5", linear.qwen, _qwen3("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")
    ),
    "qwen3_next": Family("qwen3_next", linear.qwen, _qwen3("qwen3_next", "Qwen3NextForCausalLM")),
    "qwen4": Family("qwen3_5", linear.qwen),
    "qwen4_exp": Family("qwen3_5", linear.qwen),
    "qwen4_moe": Family("qwen3_5", linear.qwen),
}
"""Each key is a `model_type` without `_text`, and a folder of `transformers.models`."""


def family_name(config: Config) -> str:
    """Its key in `FAMILIES`, if it has one. Kimi K3's text model is a Kimi Linear."""
    return "kimi_linear" if config.family == "kimi_k3" else config.family


def read_family(values: Any, served: Collection[str]) -> tuple[Family, Config]:
    """The family of a `config.json`, which must be one of `served`, and its text model's part."""
    if not isinstance(values, Mapping):
        raise TypeError(
            f"config must be a dict, as in config.json or from to_dict(), got "
            f"{type(values).__name__}"
        )
    whole = Config("config", values)
    name = whole.choice("model_type", family_name(whole) or whole.get("model_type"), served)
    text = Config("config", {**(whole.section("text_config").values or values), "model_type": name})
    text.choice("hidden_act", text.get("hidden_act", "silu"), FAMILIES[name].activations)
    return FAMILIES[name], text
