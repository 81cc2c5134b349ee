"""What the chunked and the recurrent form of the gated delta rule share."""

import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.delta_rule.common.arguments import Arguments, Tokens
from q7x2_jax._core.checks import (
    Sizes,
    Spec,
    by_row,
    by_sequence,
    check_groups,
    check_lower_bound,
    check_segments_alone,
)
from q7x2_jax._core.declaration import Role
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.common.pool import pool_arguments
from q7x2_jax._ops.common.segments import Segments

StateLayout = Literal["kv", "vk"]

ROLES = {
    Role.ACTIVATION: "q k v",
    Role.TOKENS: "g beta",
    Role.STATE: "initial_state",
    Role.OFFSETS: "cu_seqlens",
    Role.IDS: "segment_ids",
    Role.SLOTS: "state_indices",
    Role.STARTS: "start_indices",
}
INPUTS = "q k v g beta a_log dt_bias initial_state cu_seqlens"
_LARGEST_KEY = 256


def state_axes(call: Any) -> dict[str, str]:
    return {"initial_state": "sequences Hv " + " ".join(call.state_layout.upper())}


def rule_results(sizes: Sizes, call: Any) -> tuple[Spec, Spec | None]:
    check_groups(sizes, "v")
    check_segments_alone(
        call.segment_ids, call.cu_seqlens, call.initial_state, call.output_final_state
    )
    if sizes["K"] == 0:
        raise ValueError("q and k must have a head size of at least 1, got 0")
    scale = call.scale
    if not (scale is None or isinstance(scale, numbers.Real) or getattr(scale, "shape", 0) == ()):
        raise TypeError(f"scale must be a number, got {scale!r}")
    _check_raw_gates(sizes, call)
    out = Spec(call.v.shape, call.v.dtype)
    if call.state_indices is not None:
        return out, Spec(call.initial_state.shape, call.initial_state.dtype)
    return out, Spec(
        sizes.shape(state_axes(call)["initial_state"]), jnp.float32
    ) if call.output_final_state else None


def _check_raw_gates(sizes: Sizes, call: Any) -> None:
    for name in ("dt_bias", "lower_bound"):
        if getattr(call, name) is not None and call.a_log is None:
            raise ValueError(f"{name} is for raw gates, and needs a_log too")
    if call.dt_bias is not None:
        sizes.match("dt_bias", call.dt_bias, "Hv K" if len(call.g.shape) == 4 else "Hv")
    check_lower_bound(call.lower_bound)


def run_rule(
    ops: tuple[Op, Op],
    tokens: Tokens,
    state: Any,
    packing: tuple[Any, Any],
    indices: tuple[Any, ...],
    *,
    scale: Any,
    final_state: bool,
    **options: Any,
) -> tuple[Array, Any]:
    """Binds the first of `ops`, or with a pool the second. `packing` is the offsets and the ids."""
    segments, batch = Segments.of(packing[1], packing[0]), tokens.v.shape[0]
    static_scale, rescale = split_scale(scale, tokens.k.shape[3])
    options = rule_options(scale=static_scale, **options)
    # Padding runs as a sequence, whose NaN would reach the gradients of the gates' parameters.
    clear = segments.clear_gradient if tokens.a_log is None else segments.clear
    inputs = *map(clear, tokens[:5]), *tokens[5:]
    if indices[0] is None:
        offsets, state = by_row(batch, segments.offsets, state)
        out, state = ops[0](*inputs, state, offsets, final_state=bool(final_state), **options)
        state = by_sequence(state)
    else:
        rest = pool_arguments(batch, segments.offsets, *indices)
        out, state = ops[1](*inputs, state, *rest, final_state=True, **options)
    return rescaled(segments.clear(out), rescale), state


def rule_options(
    *, normalize_qk: bool, lower_bound: Any, state_layout: str, **options: Any
) -> dict[str, Any]:
    """A primitive's options, from the arguments of the public function."""
    bound = None if lower_bound is None else float(lower_bound)
    own = {"normalize": bool(normalize_qk), "values_first": state_layout == "vk"}
    return options | own | {"lower_bound": bound}


def rescaled(out: Any, factor: Any) -> Any:
    """Applies the traced factor from `split_scale`, if there is one."""
    return out if factor is None else (out.astype(jnp.float32) * factor).astype(out.dtype)


def split_scale(scale: Any, key_size: int) -> tuple[float, Any]:
    """Splits `scale` into a constant for the kernel and, if it is traced, a later factor."""
    default = 1 / math.sqrt(key_size)
    if isinstance(scale, jax.core.Tracer):
        return default, jnp.asarray(scale, jnp.float32) / default
    return default if scale is None else float(scale), None


def rule_specs(*arrays: Any, final_state: bool, values_first: bool, **_: Any) -> list[Spec | None]:
    call = Arguments.of(*arrays)
    final, v = call.final(values_first), call.tokens.v
    return [Spec(v.shape, v.dtype), Spec(final.shape, final.dtype) if final_state else None]


def triton_obstacle(q: Any, k: Any, v: Any, *rest: Any, **options: Any) -> str | None:
    if k.shape[3] > _LARGEST_KEY:
        return f"the kernels take keys of up to {_LARGEST_KEY} channels, got {k.shape[3]}"
    return None
