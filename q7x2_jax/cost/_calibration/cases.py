"""The programs that a calibration times. A case's name identifies its measurement in a file."""

import enum
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import q7x2_jax
from q7x2_jax._ops.gating.op import gdn_gates

Built = tuple[Callable[..., Any], dict[str, Any]]  # A function, and its arguments' shapes by name.
Shrink = Callable[[int], int]  # Scales a large size down, for a trial on a CPU.


class Purpose(enum.Enum):
    FIT = "fitted"
    OP = "q7x2's ops"
    LAYER = "whole layers"


class Case(NamedTuple):
    name: str
    role: Purpose
    build: Callable[[], Built]


def _array(*shape: int, dtype: Any = jnp.bfloat16) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


_float32, _int32 = partial(_array, dtype=jnp.float32), partial(_array, dtype=jnp.int32)
_CONSTANTS = ("cos_sin_cache", "positions", "lengths", "attention_mask")


def _backward(build: Callable[[], Built]) -> Built:
    """The backward pass, with as much of the forward pass as it needs."""
    fn, inputs = build()

    def gradients(cotangents: Any, **arrays: Any) -> Any:
        fixed = {name: arrays.pop(name) for name in _CONSTANTS if name in arrays}
        return jax.vjp(lambda arrays: fn(**arrays, **fixed), arrays)[1](cotangents)

    return gradients, inputs | {"cotangents": jax.eval_shape(fn, **inputs)}


def _rule_inputs(batch: int, length: int, keys: int, values: int, size: int, dtype: str) -> Any:
    qk, v = (_array(batch, length, heads, size, dtype=dtype) for heads in (keys, values))
    gate = _float32(batch, length, values)
    return {"q": qk, "k": qk, "v": v, "g": gate, "beta": gate}


def _chunk_gated_delta_rule(
    n: Shrink,
    batch: int,
    length: int,
    keys: int,
    values: int,
    size: int = 128,
    dtype: str = "bfloat16",
) -> Built:
    inputs = _rule_inputs(batch, n(length), keys, values, size, dtype)
    return partial(q7x2_jax.chunk_gated_delta_rule, normalize_qk=True), inputs


def _channel_gates(n: Shrink, batch: int, length: int, heads: int) -> Built:
    rule, inputs = _chunk_gated_delta_rule(n, batch, length, heads, heads)
    return rule, inputs | {"g": _float32(*inputs["k"].shape)}


def _recurrent_gated_delta_rule(
    n: Shrink, batch: int, length: int, keys: int, values: int
) -> Built:
    inputs = _rule_inputs(n(batch), length, keys, values, 128, "bfloat16")
    fn = partial(q7x2_jax.recurrent_gated_delta_rule, normalize_qk=True, output_final_state=True)
    return fn, inputs | {"initial_state": _float32(n(batch), values, 128, 128)}


def _causal_conv1d(n: Shrink, batch: int, length: int, channels: int) -> Built:
    inputs = {"x": _array(batch, n(length), channels), "weight": _array(channels, 4)}
    return q7x2_jax.causal_conv1d, inputs


def _causal_conv1d_update(n: Shrink, batch: int, channels: int) -> Built:
    x, state = (_array(n(batch), length, channels) for length in (1, 3))
    return q7x2_jax.causal_conv1d_update, {"x": x, "state": state, "weight": _array(channels, 4)}


def _gated_rmsnorm(n: Shrink, tokens: int, heads: int) -> Built:
    x = _array(1, n(tokens), heads, 128)
    return q7x2_jax.gated_rmsnorm, {"x": x, "z": x, "weight": _array(128)}


def _gates(n: Shrink, tokens: int, heads: int) -> Built:
    gate, parameter = _array(1, n(tokens), heads), _float32(heads)
    return gdn_gates, {"b": gate, "a": gate, "a_log": parameter, "dt_bias": parameter}


def _fused_gdn_gating(n: Shrink, tokens: int, keys: int, values: int) -> Built:
    qk = _array(1, n(tokens), keys, 128)
    return q7x2_jax.fused_gdn_gating, {"q": qk, "k": qk} | _gates(n, tokens, values)[1]


def _apply_padding_mask(n: Shrink, batch: int, length: int, width: int) -> Built:
    x, mask = _array(batch, n(length), width), _array(batch, n(length), dtype=bool)
    return q7x2_jax.apply_padding_mask, {"hidden_states": x, "attention_mask": mask}


def _split_qkv_rmsnorm_rope(n: Shrink, tokens: int, queries: int, keys: int) -> Built:
    return partial(q7x2_jax.split_qkv_rmsnorm_rope, num_q_heads=queries, num_kv_heads=keys), {
        "qkv": _array(n(tokens), (queries + 2 * keys) * 128),
        "cos_sin_cache": _float32(n(tokens), 128),
        "positions": _int32(n(tokens)),
        "q_weight": _array(128),
        "k_weight": _array(128),
    }


def _parametric_attention(n: Shrink, rows: int, width: int, sequences: int) -> Built:
    x, query = _float32(n(rows), width), _float32(width)
    return q7x2_jax.parametric_attention, {"x": x, "query": query, "lengths": _int32(n(sequences))}


def _parametric_attention_pool(n: Shrink, *sizes: int) -> Built:
    return q7x2_jax.parametric_attention_pool, _parametric_attention(n, *sizes)[1]


def _patch_embed(n: Shrink, batch: int, channels: int, side: int, patch: int, width: int) -> Built:
    x, weight = _float32(n(batch), channels, side, side), _float32(width, channels, patch, patch)
    return q7x2_jax.patch_embed, {"x": x, "weight": weight}


def _elementwise(n: Shrink, rows: int, width: int) -> Built:
    return lambda x, y: jax.nn.silu(x) * y, dict.fromkeys("xy", _array(n(rows), width))


def _matmul(n: Shrink, rows: int, inner: int, columns: int, unit: str = "bfloat16") -> Built:
    array = _array if unit == "bfloat16" else _float32
    precision = "highest" if unit == "float32" else None
    inputs = {"x": array(n(rows), n(inner)), "w": array(n(inner), n(columns))}
    return lambda x, w: jnp.dot(x, w, precision=precision), inputs


def _convolution(n: Shrink, batch: int, side: int, channels: int) -> Built:
    def fn(x: Any, w: Any) -> Any:
        layout = "NHWC", "OHWI", "NHWC"
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)

    return fn, {"x": _array(n(batch), side, side, channels), "w": _array(channels, 3, 3, channels)}


def _attention(n: Shrink, batch: int, queries: int, keys: int, heads: int, shared: int) -> Built:
    implementation: Any = "cudnn" if jax.default_backend() == "gpu" else None
    fn = partial(jax.nn.dot_product_attention, is_causal=queries > 1, implementation=implementation)
    kv = _array(batch, n(keys), shared, 128)
    return fn, {"query": _array(batch, n(queries), heads, 128), "key": kv, "value": kv}


def _layer(n: Shrink, step: str, batch: int, length: int, width: int, heads: int) -> Built:
    """A Flax `GatedDeltaNet` with 16 key heads."""
    layer_class = q7x2_jax.nn.GatedDeltaNet  # Without Flax, this says how to install it.
    from flax import nnx

    sizes: Any = {"num_k_heads": 16, "num_v_heads": heads, "head_k_dim": 128, "head_v_dim": 128}
    sizes |= {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    layer = nnx.eval_shape(lambda: layer_class(n(width), **sizes, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(layer)
    parameters, tree = jax.tree.flatten(state)
    batch, length = (n(batch), 1) if step == "decode" else (batch, n(length))
    inputs = {"parameters": parameters, "x": _array(batch, length, n(width))}

    def serve(parameters: Any, x: Any, cache: Any = None) -> Any:
        return nnx.merge(graph, jax.tree.unflatten(tree, parameters))(x, cache=cache)

    def train(parameters: Any, x: Any, cotangent: Any) -> Any:
        y, pull_back = jax.vjp(lambda *arrays: serve(*arrays)[0], parameters, x)
        return y, pull_back(cotangent)

    if step == "training":
        return train, inputs | {"cotangent": inputs["x"]}
    return serve, inputs | {"cache": jax.eval_shape(lambda: layer.init_cache(batch))}


def cases(shrink: int = 1) -> list[Case]:
    """All cases, first those that are slow to compile.

    `shrink` divides the large sizes, for a trial on a CPU.
    """

    def n(size: int) -> int:
        return max(size // shrink, 1)

    def family(
        builder: Callable[..., Built],
        fitted: Sequence[tuple[Any, ...]],
        held_out: Sequence[tuple[Any, ...]] = (),
        passes: Sequence[str] = ("backward", "forward"),
        role: Purpose = Purpose.OP,
    ) -> Iterator[Case]:
        for direction in passes:
            for sizes in (*fitted, *held_out):
                name, build = builder.__name__.lstrip("_"), partial(builder, n, *sizes)
                if direction == "backward":
                    name, build = f"{name}_backward", partial(_backward, build)
                name = f"{name}({', '.join(map(str, sizes))})"
                yield Case(name, Purpose.FIT if sizes in fitted else role, build)

    forward = partial(family, passes=("forward",))
    layers = partial(forward, _layer, [], role=Purpose.LAYER)
    ragged = [(1024, 256, 16), (262144, 256, 2048)], [(200000, 128, 500)]
    return [
        *family(_chunk_gated_delta_rule, [(1, 2048, 16, 32, 128, "float32")]),
        *layers([("training", 1, 8192, 2048, 32), ("training", 4, 2048, 5120, 48)]),
        *family(
            _chunk_gated_delta_rule,
            [(1, 256, 16, 32), (1, 4096, 16, 32), (1, 32768, 4, 8), (8, 2048, 16, 32)],
            [(1, 12288, 16, 32), (4, 1024, 8, 16)],
        ),
        *family(_channel_gates, [(1, 256, 32), (1, 8192, 32), (4, 2048, 32)], [(1, 4096, 64)]),
        *layers([("prefill", 1, 2048, 2048, 32), ("prefill", 1, 16384, 4096, 32)]),
        *layers([("decode", 8, 1, 2048, 32), ("decode", 128, 1, 5120, 48)]),
        *forward(_chunk_gated_delta_rule, [(2, 4096, 16, 32, 64)]),
        *forward(_elementwise, [(8, 2048), (2048, 4096), (16384, 4096)]),
        *forward(
            _matmul,
            [
                (8192, 8192, 8192),
                (16384, 2048, 4096),
                (4096, 4096, 2048),
                (1024, 4096, 4096),
                (8192, 2048, 64),
                (64, 8192, 8192),
                (4, 4096, 14336),
                (16, 2048, 2048),
                (16, 2048, 64),
                (4096, 4096, 4096, "tf32"),
                (4096, 4096, 4096, "float32"),
            ],
        ),
        *family(_attention, [(1, 256, 256, 32, 8), (1, 2048, 2048, 32, 8), (1, 8192, 8192, 32, 8)]),
        *forward(_attention, [(16, 1, 4096, 32, 8)]),
        *forward(
            _recurrent_gated_delta_rule,
            [(1, 1, 16, 32), (32, 1, 16, 32), (128, 1, 16, 32), (1, 8, 16, 32), (64, 4, 16, 32)],
            [(4, 1, 16, 48), (96, 1, 8, 16)],
        ),
        *family(
            _causal_conv1d,
            [(1, 128, 2048), (1, 4096, 4096), (1, 16384, 8192)],
            [(4, 2048, 6144), (1, 2048, 2048)],
        ),
        *forward(_causal_conv1d_update, [(1, 8192), (512, 8192)], [(64, 10240)]),
        *family(_gated_rmsnorm, [(8, 32), (2048, 32), (16384, 32)], [(8192, 48), (1024, 16)]),
        *family(_gates, [(8, 32), (65536, 32)]),
        *family(_split_qkv_rmsnorm_rope, [(16, 64, 8), (8192, 64, 8)], [(4096, 32, 8)]),
        *forward(_split_qkv_rmsnorm_rope, [(2048, 64, 8)], [(512, 16, 2)]),
        *forward(_convolution, [(1, 16, 64), (64, 64, 256)]),
        *family(_apply_padding_mask, [(1, 8, 2048), (8, 4096, 4096)], [(4, 2048, 5120)]),
        *family(_fused_gdn_gating, [(8, 16, 32), (16384, 16, 32)], [(4096, 16, 48)]),
        *family(
            _patch_embed, [(4, 16, 32, 2, 1024), (64, 3, 224, 16, 768)], [(16, 3, 384, 16, 1024)]
        ),
        *family(_parametric_attention, *ragged),
        *family(_parametric_attention_pool, *ragged),
    ]
