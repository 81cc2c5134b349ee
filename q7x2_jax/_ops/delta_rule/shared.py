"""What the chunked and the recurrent form of the gated delta rule share."""

import math
import numbers
from types import SimpleNamespace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.slots import SlotIndices
from pallas_kernels.delta_rule.common.arguments import Arguments
from pallas_kernels.delta_rule.common.variants import variant_of
from q7x2_jax._core.checks import (
    Sizes,
    Spec,
    by_row,
    by_sequence,
    check_groups,
    check_lower_bound,
    parents_by_row,
)
from q7x2_jax._core.declaration import Role
from q7x2_jax._ops.common.pool import pool_arguments
from q7x2_jax._ops.common.segments import Segments
from q7x2_jax._ops.delta_rule.op import RuleOp

StateLayout = Literal["kv", "vk"]

ROLES = {Role.ACTIVATION: "q k v", Role.TOKENS: "g beta"}


def state_axes(call: SimpleNamespace) -> dict[str, str]:
    last = "R" if call.state_layout == "resumable" else " ".join(call.state_layout.upper())
    return {"initial_state": f"sequences Hv {last}"}


def rule_results(sizes: Sizes, call: SimpleNamespace) -> tuple[Spec, Spec | None]:
    check_groups(sizes, "v")
    if sizes["K"] == 0:
        raise ValueError("q and k must have a head size of at least 1, got 0")
    scale = call.scale
    if not (scale is None or isinstance(scale, numbers.Real) or getattr(scale, "shape", 0) == ()):
        raise TypeError(f"scale must be a number, got {scale!r}")
    _check_raw_gates(sizes, call)
    out = Spec(call.v.shape, call.v.dtype)
    if call.state_indices is not None:
        return out, Spec(call.initial_state.shape, call.initial_state.dtype)
    final = Spec(sizes.shape(state_axes(call)["initial_state"]), jnp.float32)
    return out, final if call.output_final_state else None


def _check_raw_gates(sizes: Sizes, call: SimpleNamespace) -> None:
    for name in ("dt_bias", "lower_bound"):
        if getattr(call, name) is not None and call.a_log is None:
            raise ValueError(f"{name} is for raw gates, and needs a_log too")
    if call.dt_bias is not None:
        sizes.match("dt_bias", call.dt_bias, variant_of(call.g, call.beta).gate_axes)
    check_lower_bound(call.lower_bound)


def run_rule(
    plain: RuleOp,
    in_pool: RuleOp,
    call: Arguments,
    *,
    segment_ids: Array | None,
    scale: float | Array | None,
    normalize_qk: bool,
    lower_bound: float | None,
    state_layout: str,
    final_state: bool,
    **options: Any,
) -> tuple[Array, Array | None]:
    """Binds one of the primitives, to arrays as the public functions take them."""
    tokens, indices, batch = call.tokens, call.indices, call.tokens.v.shape[0]
    segments = Segments.of(segment_ids, call.offsets)
    options["scale"], rescale = split_scale(scale, tokens.k.shape[3])
    options |= {"normalize": bool(normalize_qk), "values_first": state_layout == "vk"}
    options["lower_bound"] = None if lower_bound is None else float(lower_bound)
    # Padding runs as a sequence, whose NaN would reach the gradients of the gates' parameters.
    tokens = tokens.map_tokens(segments.clear_gradient if tokens.a_log is None else segments.clear)

    def run(cu_seqlens: Any, initial_state: Any = None, output_final_state: bool = False) -> Any:
        if indices is not None and indices.state is not None:
            offsets, *by_rows = pool_arguments(batch, cu_seqlens, *indices)
            in_slots = Arguments(tokens, initial_state, offsets, SlotIndices(*by_rows))
            return in_pool(in_slots, final_state=True, **options)
        offsets, state = by_row(batch, cu_seqlens, initial_state)
        in_rows = Arguments(tokens, state, offsets, parents=parents_by_row(batch, call.parents))
        out, state = plain(in_rows, final_state=output_final_state, **options)
        return out, by_sequence(state)

    out, state = segments.call(run, call.state, final_state)
    return rescaled(out, rescale), state


def rescaled(out: Array, factor: Array | None) -> Array:
    """Applies the traced factor from `split_scale`, if there is one."""
    return out if factor is None else (out.astype(jnp.float32) * factor).astype(out.dtype)


def split_scale(scale: float | Array | None, key_size: int) -> tuple[float, Array | None]:
    """Splits `scale` into a constant for the kernel and, if it is traced, a later factor."""
    default = 1 / math.sqrt(key_size)
    if isinstance(scale, jax.core.Tracer):
        return default, jnp.asarray(scale, jnp.float32) / default
    return default if scale is None else float(scale), None
