"""The cases of RoPE and of parametric attention. On a CPU they are float32 and short."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

import torch_bridge
from benchmarks.clock import DEVICE, ON_GPU
from benchmarks.contest import Contender, Contest
from benchmarks.ops import SHORTER, _contest, normal

_HEAD, _Q_HEADS, _KV_HEADS = 128, 64, 8


def _in_torch(function: Callable[..., Any]) -> list[Contender]:
    compiled = [Contender("torch.compile", torch.compile(function, dynamic=False))]
    return [Contender("torch", function), *compiled * ON_GPU]


def _torch_rope(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, *, cos_sin_cache: Tensor, positions: Tensor
) -> tuple[Tensor, ...]:
    cos, sin = cos_sin_cache.detach()[positions, None].chunk(2, dim=-1)

    def transform(x: Tensor, weight: Tensor) -> Tensor:
        heads = x.unflatten(1, (-1, _HEAD)).float()
        a, b = torch.rms_norm(heads, [_HEAD], weight.float(), 1e-6).chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(1).to(x.dtype)

    q, k, v = qkv.split([_HEAD * heads for heads in (_Q_HEADS, _KV_HEADS, _KV_HEADS)], dim=1)
    return transform(q, q_weight), transform(k, k_weight), v.contiguous()


def rope(tokens: int) -> Contest:
    tokens = max(tokens // SHORTER, 16)
    inputs = {
        "qkv": normal(tokens, (_Q_HEADS + 2 * _KV_HEADS) * _HEAD),
        "cos_sin_cache": torch_bridge.rope_cache(tokens, _HEAD, device=DEVICE),
        "positions": torch.arange(tokens, dtype=torch.int32, device=DEVICE),
        "q_weight": normal(_HEAD),
        "k_weight": normal(_HEAD),
    }
    heads: dict[str, Any] = {"num_q_heads": _Q_HEADS, "num_kv_heads": _KV_HEADS}
    return _contest(
        "split_qkv_rmsnorm_rope", inputs, _in_torch(_torch_rope), backward=False, **heads
    )


def _segment_ops(x: jax.Array, query: jax.Array, lengths: jax.Array, *, pooled: bool) -> jax.Array:
    numbers = jnp.repeat(jnp.arange(len(lengths)), lengths, total_repeat_length=len(x))
    segments: Any = {
        "segment_ids": numbers,
        "num_segments": len(lengths),
        "indices_are_sorted": True,
    }
    logits = jnp.sum(x * query, axis=1)
    peaks = jax.ops.segment_max(jax.lax.stop_gradient(logits), **segments)
    weights = jnp.exp(logits - peaks[numbers])
    y = x * (weights / jax.ops.segment_sum(weights, **segments)[numbers])[:, None]
    return jax.ops.segment_sum(y, **segments) if pooled else y


def _torch_attention(x: Tensor, query: Tensor, lengths: Tensor, *, pooled: bool) -> Tensor:
    numbers = torch.repeat_interleave(lengths.long(), output_size=len(x))
    logits, zeros = (x * query).sum(1), x.new_zeros(len(lengths))
    peaks = zeros.scatter_reduce(0, numbers, logits.detach(), "amax", include_self=False)
    weights = (logits - peaks[numbers]).exp()
    y = x * (weights / zeros.index_add(0, numbers, weights)[numbers])[:, None]
    return x.new_zeros(len(lengths), x.shape[1]).index_add(0, numbers, y) if pooled else y


def attention(*, pooled: bool, long: bool) -> Contest:
    """Sequences of 20 rows on average. If `long`, one in their middle has half of all rows."""
    rows = 1_000_000 // SHORTER
    short = rows // 2 if long else rows
    count = short // 20
    lengths = np.random.default_rng(0).multinomial(short, np.full(count, 1 / count))
    lengths[count // 2] += rows - short
    inputs = {
        "x": normal(rows, 256, dtype=torch.float32),
        "query": normal(256, dtype=torch.float32) / 16,
        "lengths": torch.tensor(lengths, dtype=torch.int32, device=DEVICE),
    }
    peers = [Contender("segment ops", partial(_segment_ops, pooled=pooled), in_jax=True)]
    peers += _in_torch(partial(_torch_attention, pooled=pooled))
    # The segment ops' backward pass takes 17 s on a long sequence.
    return _contest("parametric_attention" + "_pool" * pooled, inputs, peers, backward=not long)


CASES: dict[str, Callable[[], Contest]] = {
    **{f"rope {tokens}": partial(rope, tokens) for tokens in (16, 8192)},
    "attention, short sequences": partial(attention, pooled=False, long=False),
    "attention, one long sequence": partial(attention, pooled=False, long=True),
    "pool, short sequences": partial(attention, pooled=True, long=False),
    "pool, one long sequence": partial(attention, pooled=True, long=True),
}
