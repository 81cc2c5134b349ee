"""`q7x2 estimate`."""

import textwrap
from collections import Counter
from dataclasses import replace
from pathlib import Path

from q7x2_jax import cost
from q7x2_jax._command.blocks import ModelStep
from q7x2_jax._command.decoder import Decoder
from q7x2_jax._command.terminal import count, say, show
from q7x2_jax._core.configs.stack import LatentAttention, Stack
from q7x2_jax._core.writing import check_writable
from q7x2_jax.shapes._models import Model, find_model, read_stack

_MOST_TOKENS = 2**24
_WIDTH = 100
# The tests compare these families' layers with transformers'.
CHECKED_FAMILIES = (
    *("deepseek_v3", "gemma2", "gemma3", "glm4", "glm4_moe", "glm_moe_dsa", "llama", "mistral"),
    *("mixtral", "olmo_hybrid", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_5", "qwen3_5_moe"),
    *("qwen3_moe", "qwen3_next", "bailing_hybrid", "glm5_next", "kimi_linear"),
)


def estimate_model(
    name: str, *, tokens: int, batch: int, tp: int, device: str, trace: Path | None
) -> None:
    if tokens * batch > _MOST_TOKENS:
        raise ValueError(
            f"--tokens times --batch must be at most {_MOST_TOKENS:,}, got {tokens * batch:,}"
        )
    model = find_model(name)
    if trace is not None:
        check_writable(trace)
        if any(trace.resolve() == Path(x).resolve() for x in (model.name, device)):
            raise ValueError(f"{trace} is an input. Give the trace a file of its own")
    stack = read_stack(model, tp)
    decoders = (
        Decoder(stack, ModelStep(batch, tokens, 0)),
        Decoder(stack, ModelStep(batch, 1, tokens)),
    )
    prefill, decode = (cost.estimate(x, x.arrays, device=device) for x in decoders)

    kinds = Counter(f"{layer.mixer} + {layer.feed_forward}" for layer in stack.layers)
    sequences = count(batch, "sequence")
    lines = [
        f"{model.name} on {f'each of {tp} × ' if tp > 1 else ''}{prefill.device}, in bfloat16",
        f"Layers: {', '.join(f'{number} × {kind}' for kind, number in kinds.items())}",
        *("", f"Prefill: {sequences} of {count(tokens, 'token')}", _ops(prefill)),
        *("", f"Decode: the next token of {sequences}", _ops(decode), ""),
        f"Prefill  {_speed(prefill, batch * tokens)}",
        f"Decode   {_speed(decode, batch)}",
        f"Memory   {_size(decoders[0].weight_bytes)} of weights and "
        f"{_size(decoders[0].cache_bytes)} of cache{' on each GPU' * (tp > 1)}",
        "",
        *(textwrap.fill(x, _WIDTH) for x in dict.fromkeys(_remarks(prefill) + _remarks(decode))),
        "Left out:",
        *(
            textwrap.fill(f"- {x}", _WIDTH, subsequent_indent="  ")
            for x in _left_out(model, stack, tp)
        ),
    ]
    show("\n".join(lines))
    if trace is not None:
        delay = prefill.total_us
        later = (replace(x, start_us=x.start_us + delay) for x in decode.events)
        replace(prefill, events=(*prefill.events, *later)).to_chrome_trace(trace)
        say(f"Wrote the prefill and then the decode step to {trace}.")


def _ops(report: cost.Report) -> str:
    """The report's table without the remarks below it, which both steps share."""
    return report.table().partition("\n\n")[0]


def _remarks(report: cost.Report) -> list[str]:
    unknown = f"Charged only their bytes: {', '.join(report.unknown)}."
    return [f"Profile: {report.source}.", *[unknown] * bool(report.unknown), *report.notes]


def _speed(report: cost.Report, tokens: int) -> str:
    return f"{report.total_us / 1e3:,.2f} ms, {tokens / report.total_us * 1e6:,.0f} tokens/s"


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _left_out(model: Model, stack: Stack, tp: int) -> list[str]:
    config = model.config
    layer_types = set(config.items("layer_types", str) or ())
    is_sparse = (
        config.get("index_topk")
        or config.get("dsa_config")
        or layer_types & {"indexed_attention", "chunked_attention"}
    )
    cases = {
        f"Communication between the {tp} GPUs: two all-reduces a layer, one for the embedding, "
        "and a gather of the logits.": tp > 1,
        "Sampling, the host's time, and any vision tower or draft layers.": True,
        "The memory of activations, and whether the model fits the card.": True,
        "Uneven routing: tokens are spread over as many experts as they can be.": stack.experts,
        "Quantisation: the config has some, and is costed in bfloat16.": config.get(
            "quantization_config"
        ),
        "Sparse attention and its indexer: every token attends to all before it.": is_sparse,
        "Hyper-connections: the residual stream is costed as one copy.": config.get("hc_mult"),
        "Attention over earlier layers: the residual stream is costed as a plain sum.": config.get(
            "attn_res_block_size"
        ),
        "Kernels made for latent attention: prefill pads the heads to one size, and decoding "
        "reads the cache twice.": isinstance(stack.attention, LatentAttention),
        f"Whatever sets model_type {config.family!r} apart: its layers are taken to be like "
        "Llama's, with a gated MLP.": config.family not in CHECKED_FAMILIES,
    }
    return [text for text, applies in cases.items() if applies]
