"""Each op's rows: its shapes on one GPU, for each tensor-parallel size and number of tokens."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from q7x2_jax._core.checks import check_choice
from q7x2_jax._core.configs.stack import Attention, LatentAttention, LinearAttention
from q7x2_jax.shapes._models import Model, ModelName, built_in_models, find_model

Shape = tuple[int, ...]

ROPE = "split_qkv_rmsnorm_rope"
BF16, FLOAT = "DT_BF16", "DT_FLOAT"

_TOKENS = (1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
# In decoding each token brings a state of its own, of megabytes.
_SEQUENCES = _TOKENS[:8]


@dataclass(frozen=True)
class ShapeRow:
    """One call of an op.

    Attributes:
        input_shapes: The shape of each input.
        output_shapes: The shape of each output.
        extra_values: The CSV's four type and format columns: a word for each tensor, joined by `;`.
        op: The op's name.
        parameters: What the shapes leave open, such as `{"head_dim": 256}`.
    """

    input_shapes: list[Shape]
    output_shapes: list[Shape]
    extra_values: dict[str, str]
    op: str
    parameters: dict[str, int]


def generate_rows(op: str, model_names: Iterable[ModelName] | None = None) -> Iterator[ShapeRow]:
    """One row for each distinct shape that `op` meets on one GPU.

    Args:
        op: `"split_qkv_rmsnorm_rope"`, `"chunk_gated_delta_rule"`, `"recurrent_gated_delta_rule"`,
            `"causal_conv1d"`, `"causal_conv1d_update"` or `"gated_rmsnorm"`.
        model_names: Built-in models, in any case and punctuation, or paths of transformers'
            `config.json` or of its folder. None means every built-in model. A model that does not
            use the op gives no rows.

    Example:
        >>> next(generate_rows("causal_conv1d", ["qwen3.5-9b"])).input_shapes
        [(1, 1, 8192), (8192, 4)]
    """
    check_choice("op", op, tuple(GRIDS))
    if isinstance(model_names, str | os.PathLike):
        model_names = [model_names]
    names = built_in_models() if model_names is None else model_names
    return iter(rows_of(op, [find_model(name) for name in names]))


def generate_split_qkv_rmsnorm_rope_rows(
    model_names: Iterable[ModelName] | None = None,
) -> Iterator[ShapeRow]:
    """`generate_rows` for the QKV split with RMSNorm and RoPE. Latent attention gives no rows.

    Args:
        model_names: As for `generate_rows`.

    Example:
        >>> row = next(generate_split_qkv_rmsnorm_rope_rows(["Qwen3-32B"]))
        >>> row.input_shapes, row.output_shapes
        ([(1, 10240), (128,)], [(1, 8192), (1, 1024), (1, 1024)])
    """
    return generate_rows(ROPE, model_names)


def rows_of(op: str, models: Iterable[Model]) -> list[ShapeRow]:
    grid = GRIDS[op]
    rows: dict[str, ShapeRow] = {}
    for model in models:
        for heads in _shares(op, model):
            for tokens in grid.tokens:
                row = _row(op, grid.call(heads, tokens))
                rows.setdefault(repr(row), row)
    return list(rows.values())


def why_unused(op: str, model: Model) -> str | None:
    """Why the model gives no rows of this op, if so."""
    if op != ROPE:
        return "it has no layers on the delta rule" if model.linear is None else None
    if isinstance(model.attention, LatentAttention):
        return "it has latent attention (MLA)"
    return None if model.attention.rotary_dim else "it rotates no channels"


def _shares(op: str, model: Model) -> list[Attention | LatentAttention | LinearAttention]:
    if why_unused(op, model):
        return []
    heads = model.attention if op == ROPE else model.linear
    shares = (heads.split(tp) for tp in model.tp_sizes if heads and model.attention.split(tp))
    return [share for share in shares if share]


class _Call(NamedTuple):
    inputs: Sequence[tuple[Shape, str]]
    outputs: Sequence[tuple[Shape, str]]
    parameters: dict[str, int]


def _row(op: str, call: _Call) -> ShapeRow:
    extra_values = {}
    for side, tensors in (("Input", call.inputs), ("Output", call.outputs)):
        extra_values[f"{side} Data Types"] = ";".join(dtype for _, dtype in tensors)
        extra_values[f"{side} Formats"] = ";".join("ND" for _ in tensors)
    inputs, outputs = ([shape for shape, _ in tensors] for tensors in (call.inputs, call.outputs))
    return ShapeRow(inputs, outputs, extra_values, op, call.parameters)


def _rope(heads: Attention, tokens: int) -> _Call:
    q, kv = heads.q_heads * heads.head_dim, heads.kv_heads * heads.head_dim
    return _Call(
        [((tokens, q + 2 * kv), BF16), ((heads.rotary_dim,), BF16)],
        [((tokens, width), BF16) for width in (q, kv, kv)],
        {"head_dim": heads.head_dim},
    )


def _rule(heads: LinearAttention, batch: int, length: int, *, continued: bool) -> _Call:
    key = (batch, length, heads.k_heads, heads.k_dim), BF16
    value = (batch, length, heads.v_heads, heads.v_dim), BF16
    gate = (batch, length, heads.v_heads), FLOAT
    state = (batch, heads.v_heads, heads.k_dim, heads.v_dim), FLOAT
    decay = ((*gate[0], heads.k_dim), FLOAT) if heads.has_channel_gates else gate
    inputs = [key, key, value, decay, gate, *([state] if continued else [])]
    return _Call(inputs, [value, state], {"normalize_qk": 1})


def _conv(heads: LinearAttention, tokens: int) -> _Call:
    x = (1, tokens, heads.channels), BF16
    return _Call([x, ((heads.channels, heads.taps), BF16)], [x], {})


def _conv_update(heads: LinearAttention, sequences: int) -> _Call:
    x, state = (((sequences, length, heads.channels), BF16) for length in (1, heads.taps - 1))
    return _Call([x, state, ((heads.channels, heads.taps), BF16)], [x, state], {})


def _norm(heads: LinearAttention, tokens: int) -> _Call:
    x = (tokens, heads.v_heads, heads.v_dim), BF16
    return _Call([x, x, ((heads.v_dim,), BF16)], [x], {})


class _Grid(NamedTuple):
    call: Callable[[Any, int], _Call]
    tokens: tuple[int, ...] = _TOKENS


GRIDS = {
    ROPE: _Grid(_rope),
    "chunk_gated_delta_rule": _Grid(lambda heads, n: _rule(heads, 1, n, continued=False)),
    "recurrent_gated_delta_rule": _Grid(
        lambda heads, n: _rule(heads, n, 1, continued=True), _SEQUENCES
    ),
    "causal_conv1d": _Grid(_conv),
    "causal_conv1d_update": _Grid(_conv_update, _SEQUENCES),
    "gated_rmsnorm": _Grid(_norm),
}
