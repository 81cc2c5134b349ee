"""The work of q7x2's own ops, from their primitives' names, options and shapes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from q7x2_jax._core.cost.work import Work, nbytes, product_unit, size

# A sequence of more chunks than this either is cut into pieces that run side by side, or has
# enough neighbours to hide its latency.
_LONGEST_SCAN = 32


class Use(NamedTuple):
    """A pass of an op. `arguments` has None for what is absent, and cotangents after the inputs."""

    name: str
    backward: bool
    arguments: Sequence[Any]
    results: Sequence[Any]
    options: Mapping[str, Any]

    @property
    def public_name(self) -> str:
        stem = self.name.removesuffix("_in_pool").removesuffix("_split")
        return stem + "_backward" * self.backward

    def work(self, kind: str, flops: int, unread: int = 0, **rest: Any) -> Work:
        """Takes the forward pass's flops. A backward pass does about three times as many."""
        moved = nbytes(*self.arguments, *self.results) - unread
        kind, slash, variant = kind.partition("/")
        kind += "_backward" * self.backward + slash + variant
        return Work(kind, flops * (3 if self.backward else 1), moved, **rest)


def work_of(use: Use) -> Work | None:
    """None for an op without a formula."""
    formula = _FORMULAS.get(use.name)
    return None if formula is None else formula(use)


def _unread_rows(table: Any, rows: int) -> int:
    return nbytes(table) * max(table.shape[0] - rows, 0) // max(table.shape[0], 1)


def _idle_slots(use: Use, pool: int) -> int:
    """A pool is read and written only where the indices, which come last, point."""
    if not use.name.endswith("_in_pool"):
        return 0
    return 2 * _unread_rows(use.arguments[pool], size(use.arguments[-1]))


def _sequence_length(v: Any, offsets: Any) -> int:
    """The mean, since offsets are data."""
    return math.ceil(v.shape[-3] / (1 if offsets is None else max(offsets.shape[-1] - 1, 1)))


def _chunk_rule(use: Use) -> Work:
    _, k, v, g, _, _, offsets = use.arguments[:7]
    keys, values, chunk = k.shape[-1], v.shape[-1], use.options.get("chunk", 64)
    # For each token: three products with the state, and four with the other tokens of its chunk.
    flops = 2 * size(g) * (3 * keys * values + 2 * chunk * (keys + values))
    steps = min(math.ceil(_sequence_length(v, offsets) / chunk), _LONGEST_SCAN)
    if k.dtype.itemsize > 2:
        return use.work("chunk_gated_delta_rule/float32", flops, unit="tf32x3", steps=steps)
    variant = "" if (keys, values) == (128, 128) else "/other_heads"
    return use.work(f"chunk_gated_delta_rule{variant}", flops, unit="bfloat16", steps=steps)


def _recurrent_rule(use: Use) -> Work:
    if use.backward:
        return _chunk_rule(use)
    _, k, v, _, _, _, offsets = use.arguments[:7]
    flops, steps = 7 * size(v) * k.shape[-1], _sequence_length(v, offsets)
    return use.work("recurrent_gated_delta_rule", flops, _idle_slots(use, 5), steps=steps)


def _conv(use: Use) -> Work:
    x, weight = use.arguments[:2]
    kind = "causal_conv1d/decode" if x.shape[-2] == 1 else "causal_conv1d"
    return use.work(kind, size(x) * (2 * weight.shape[-1] + 4), _idle_slots(use, 3))


def _gating(use: Use) -> Work:
    q, _, b = use.arguments[:3]
    if q is None:
        return use.work("fused_gdn_gating/gates", 10 * size(b))
    return use.work("fused_gdn_gating", 6 * size(q) + 10 * size(b))


def _rope(use: Use) -> Work:
    qkv, *_, cache, positions = use.arguments[:7]
    return use.work("split_qkv_rmsnorm_rope", 7 * size(qkv), _unread_rows(cache, size(positions)))


def _patch_embed(use: Use) -> Work:
    x, weight = use.arguments[:2]
    embedded = use.arguments[-1] if use.backward else use.results[0]
    unit = product_unit(x.dtype, tf32=False)
    if unit == "float32":
        unit = use.options["precision"]
    flops = 2 * size(embedded) * math.prod(weight.shape[1:])
    work = use.work("patch_embed", flops, unit=unit)
    return work._replace(flops=2 * flops) if use.backward else work


def _mask(use: Use) -> Work:
    x = use.arguments[0]
    return use.work(use.name, size(x), nbytes(x) * use.backward)


def _per_element(flops: int) -> Callable[[Use], Work]:
    return lambda use: use.work(use.name, flops * size(use.arguments[0]))


_FORMULAS: dict[str, Callable[[Use], Work]] = {
    "chunk_gated_delta_rule": _chunk_rule,
    "recurrent_gated_delta_rule": _recurrent_rule,
    "recurrent_gated_delta_rule_in_pool": _recurrent_rule,
    "causal_conv1d": _conv,
    "causal_conv1d_split": _conv,
    "causal_conv1d_update": _conv,
    "causal_conv1d_update_in_pool": _conv,
    "fused_gdn_gating": _gating,
    "gated_rmsnorm": _per_element(8),
    "apply_padding_mask": _mask,
    "split_qkv_rmsnorm_rope": _rope,
    "parametric_attention": _per_element(3),
    "parametric_attention_pool": _per_element(4),
    "patch_embed": _patch_embed,
    "round_tf32": _per_element(1),
}
