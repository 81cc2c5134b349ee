"""The work of the gated delta rule."""

import math

from pallas_kernels.delta_rule.common.variants import variant_of
from q7x2_jax._core.cost.work import Use, Work, size

# A sequence of more chunks than this is either split and scanned in parallel, or has
# enough neighbours to hide its latency.
_LONGEST_SCAN = 32
_SIDE_BY_SIDE = 128  # About as many heads' splits fill a card.
# The steps that summaries add to a split's, in proportion.
_SPLIT_FORWARD, _SPLIT_BACKWARD = 1.0, 0.5


def chunked(use: Use) -> Work:
    k, v, g, beta = (use.arrays[name] for name in ("k", "v", "g", "beta"))
    keys, values, chunk = k.shape[-1], v.shape[-1], use.options.get("chunk", 64)
    variant, unit = variant_of(g, beta), "bfloat16"
    kind = f"/{variant.cost_kind or 'other_heads'}"
    if not variant.cost_kind and variant.has_mosaic_kernels(k, v):  # They pad to multiples of 128.
        kind, keys, values = "", 128, math.ceil(values / 128) * 128
    # For each token: three matmuls with the state, and four with the other tokens of its chunk.
    flops = 2 * size(beta) * (3 * keys * values + 2 * chunk * (variant.key_matmuls * keys + values))
    length = _sequence_length(use)
    steps = min(math.ceil(length / chunk), _LONGEST_SCAN)
    has_few_heads = 2 * size(beta) <= _SIDE_BY_SIDE * length
    if variant.splits_often and steps == _LONGEST_SCAN and has_few_heads:
        split = size(beta) / (chunk * _SIDE_BY_SIDE)
        steps += round(split * (_SPLIT_BACKWARD if use.backward else _SPLIT_FORWARD))
    if k.dtype.itemsize > 2:
        kind, unit = "/float32", "tf32x3"
    idle = use.idle_slots("initial_state")
    return use.work(f"chunk_gated_delta_rule{kind}", flops, idle, unit=unit, steps=steps)


def recurrent(use: Use) -> Work:
    if use.backward:
        return chunked(use)
    flops = 7 * size(use.arrays["v"]) * use.arrays["k"].shape[-1]
    idle = use.idle_slots("initial_state")
    return use.work("recurrent_gated_delta_rule", flops, idle, steps=_sequence_length(use))


def _sequence_length(use: Use) -> int:
    """Returns the mean length, since an estimate cannot read the offsets."""
    offsets = use.arrays["cu_seqlens"]
    count = 1 if offsets is None else max(offsets.shape[-1] - 1, 1)
    return math.ceil(use.arrays["v"].shape[-3] / count)
