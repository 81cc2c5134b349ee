"""The work of the gated delta rule."""

import math

from pallas_kernels.delta_rule.common.settings import MOSAIC_KEYS, MOSAIC_VALUES
from q7x2_jax._core.cost.work import Use, Work, size

# A sequence of more chunks than this either is cut into pieces that run side by side, or has
# enough neighbours to hide its latency.
_LONGEST_SCAN = 32
_SIDE_BY_SIDE = 128  # About as many heads' pieces fill a card.
_CUT_FORWARD, _CUT_BACKWARD = 1.0, 0.5  # The steps that summaries add to a piece's, in proportion.


def chunked(use: Use) -> Work:
    k, v, g, beta = (use.arrays[name] for name in ("k", "v", "g", "beta"))
    keys, values, chunk = k.shape[-1], v.shape[-1], use.options.get("chunk", 64)
    variant, unit, levels = "/other_heads", "bfloat16", 1
    if len(g.shape) > len(beta.shape):
        variant, levels = "/channel_gates", 4  # The products of keys are taken at each level.
    elif k.dtype.itemsize == 2 and keys in MOSAIC_KEYS and values in MOSAIC_VALUES:
        variant, keys, values = "", 128, math.ceil(values / 128) * 128
    # For each token: three products with the state, and four with the other tokens of its chunk.
    flops = 2 * size(beta) * (3 * keys * values + 2 * chunk * (levels * keys + values))
    length = _sequence_length(use)
    steps = min(math.ceil(length / chunk), _LONGEST_SCAN)
    if levels == 1 and steps == _LONGEST_SCAN and 2 * size(beta) <= _SIDE_BY_SIDE * length:
        piece = size(beta) / (chunk * _SIDE_BY_SIDE)
        steps += round(piece * (_CUT_BACKWARD if use.backward else _CUT_FORWARD))
    if k.dtype.itemsize > 2:
        variant, unit = "/float32", "tf32x3"
    idle = use.idle_slots("initial_state")
    return use.work(f"chunk_gated_delta_rule{variant}", flops, idle, unit=unit, steps=steps)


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
