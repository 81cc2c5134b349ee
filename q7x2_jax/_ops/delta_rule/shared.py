"""What the chunked and the recurrent form of the gated delta rule share."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from q7x2_jax._core.checks import (
    Sizes,
    Spec,
    check_groups,
    check_segments_alone,
    sequences_in_row,
)
from q7x2_jax._core.declaration import Role

ROLES = {
    Role.ACTIVATION: "q k v",
    Role.TOKENS: "g beta",
    Role.STATE: "initial_state",
    Role.OFFSETS: "cu_seqlens",
    Role.IDS: "segment_ids",
}
INPUTS = "q k v g beta initial_state cu_seqlens"
_LARGEST_KEY = 256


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
    state = Spec(sizes.shape("sequences Hv K V"), jnp.float32)
    return Spec(call.v.shape, call.v.dtype), state if call.output_final_state else None


def rescaled(out: Any, factor: Any) -> Any:
    """Applies the traced factor from `split_scale`, if there is one."""
    return out if factor is None else (out.astype(jnp.float32) * factor).astype(out.dtype)


def split_scale(scale: Any, key_size: int) -> tuple[float, Any]:
    """Splits `scale` into a constant for the kernel and, if it is traced, a later factor."""
    default = 1 / math.sqrt(key_size)
    if isinstance(scale, jax.core.Tracer):
        return default, jnp.asarray(scale, jnp.float32) / default
    return default if scale is None else float(scale), None


def rule_specs(
    q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, offsets: Any, **options: Any
) -> tuple[Spec, Spec | None]:
    count = sequences_in_row(offsets)
    final = Spec((v.shape[0], count, v.shape[2], k.shape[3], v.shape[3]), jnp.float32)
    return Spec(v.shape, v.dtype), final if options["final_state"] else None


def triton_obstacle(q: Any, k: Any, v: Any, *rest: Any, **options: Any) -> str | None:
    if k.shape[3] > _LARGEST_KEY:
        return f"the kernels take keys of up to {_LARGEST_KEY} channels, got {k.shape[3]}"
    return None
