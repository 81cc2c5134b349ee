"""What the chunked and the recurrent form of the gated delta rule share."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from q7x2_jax._core.checks import Sizes, Spec, check_flag, sequences_in_row
from q7x2_jax._core.dispatch import check_implementation

TOKEN_AXES = ("b t h k", "b t h k", "b t h v", "b t h", "b t h")
_LARGEST_KEY = 256


def check_rule(
    q: Any,
    k: Any,
    v: Any,
    *,
    g: Any,
    beta: Any,
    scale: Any,
    output_final_state: bool,
    cu_seqlens: Any,
    normalize_qk: bool,
    implementation: str | None,
) -> Sizes:
    """Checks the arguments that all forms of the rule share."""
    sizes = Sizes()
    sizes.floats("q", q, "B T Hk K")
    sizes.floats("k", k, "B T Hk K", like=q)
    sizes.floats("v", v, "B T Hv V", like=q)
    sizes.floats("g", g, "B T Hv")
    sizes.floats("beta", beta, "B T Hv")
    check_groups(sizes, "v")
    if sizes["K"] == 0:
        raise ValueError("q and k must have a head size of at least 1, got 0")
    sizes.packing(cu_seqlens)
    if not (scale is None or isinstance(scale, numbers.Real) or getattr(scale, "shape", 0) == ()):
        raise TypeError(f"scale must be a number, got {scale!r}")
    check_flag("output_final_state", output_final_state)
    check_flag("normalize_qk", normalize_qk)
    check_implementation(implementation)
    return sizes


def check_groups(sizes: Sizes, name: str) -> None:
    if sizes["Hk"] == 0 or sizes["Hv"] % sizes["Hk"] != 0:
        raise ValueError(
            f"{name}'s heads must be a multiple of k's, got Hv={sizes['Hv']} and Hk={sizes['Hk']}"
        )


def rescaled(out: Any, factor: Any) -> Any:
    """The output times what `split_scale` has left over."""
    return out if factor is None else (out.astype(jnp.float32) * factor).astype(out.dtype)


def split_scale(scale: Any, key_size: int) -> tuple[float, Any]:
    """The scale that is compiled in, and what is left to multiply by if `scale` is traced."""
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
