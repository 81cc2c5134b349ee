"""Turns flash-linear-attention's arguments into those of q7x2's rules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# What transformers hands on from a model's call to each of its layers. The layer itself turns the
# packing among them into `cu_seqlens`.
_PASSING_THROUGH = {
    *("use_cache", "cache_position", "num_items_in_batch", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
    *("cu_seq_lens_k", "max_length_q", "max_length_k", "position_ids"),
}
# What only steers FLA's launches. The chunked rules also read `chunk_size`.
_HINTS = {
    *("cu_seqlens_cpu", "chunk_indices", "disable_recompute", "use_graph", "max_num_seqs"),
    *("safe_gate", "chunk_size"),
}
_LACKING = "cp_context", "return_intermediate_states", "gk", "gv"


class UnknownKeywordError(TypeError):
    """FLA may know it."""


def run(
    rule: Callable[..., Any], qkv: tuple[Tensor, Tensor, Tensor], like: Tensor, **arguments: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes the dtypes as they come, as FLA does, and gives the output in that of `like`."""
    q, k, v = qkv
    if all(isinstance(x, Tensor) and x.is_floating_point() for x in qkv):
        common = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
        qkv = q.to(common), k.to(common), v.to(common)
    with torch.autocast("cuda" if getattr(v, "is_cuda", False) else "cpu", enabled=False):
        out, final = rule(*qkv, **arguments)
    return out.to(like.dtype), final


def gates(
    g: Tensor | None, v: Tensor, raw: bool, a_log: Any, dt_bias: Any, lower_bound: Any = None
) -> dict[str, Any]:
    """FLA takes the parameters in any shape, and reads them only for raw gates.

    With a gate for each channel, `A_log` is 0 by default.
    """
    if not raw:
        return {"g": v.new_zeros(v.shape[:3], dtype=torch.float32) if g is None else g}
    if g is None or (a_log is None and g.ndim == 3):
        raise ValueError(f"use_gate_in_kernel needs {'g' if g is None else 'A_log'}, got None")

    def shaped(name: str, parameter: Tensor, shape: torch.Size) -> Tensor:
        if parameter.numel() != shape.numel():
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(parameter.shape)}")
        return parameter.reshape(shape)

    a_log = g.new_zeros(g.shape[2:3]) if a_log is None else shaped("A_log", a_log, g.shape[2:3])
    dt_bias = None if dt_bias is None else shaped("dt_bias", dt_bias, g.shape[2:])
    return {"g": g, "a_log": a_log, "dt_bias": dt_bias, "lower_bound": lower_bound}


def strength(beta: Tensor | None, v: Tensor, raw: bool, doubled: bool) -> Tensor:
    if doubled and not raw:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel=True")
    if getattr(beta, "ndim", None) == 4:
        raise NotImplementedError("q7x2 has one beta for a head, and got one for each channel")
    if beta is None:
        beta = v.new_ones(v.shape[:3], dtype=torch.float32)
    if raw:
        beta = beta.float().sigmoid()
    return 2 * beta if doubled else beta


def state_layout(state_v_first: bool, kwargs: dict[str, Any], cu_seqlens: Tensor | None) -> str:
    """`kwargs` holds the keywords that nothing else has taken. An unknown one raises."""
    refuse(**{name: kwargs.get(name) for name in _LACKING})
    # These cannot change the result.
    is_idle = dict.fromkeys([*_PASSING_THROUGH, *_HINTS, *_LACKING], True) | {
        "head_first": not kwargs.get("head_first"),
        "is_causal": kwargs.get("is_causal") is not False,
        "lower_bound": kwargs.get("lower_bound") is None,
        "seq_idx": kwargs.get("seq_idx") is None or cu_seqlens is not None,
    }
    older = "transpose_state_layout"
    if unknown := [name for name in kwargs if name != older and not is_idle.get(name)]:
        raise UnknownKeywordError(f"got unexpected keyword arguments: {', '.join(unknown)}")
    if state_v_first and older in kwargs:
        raise ValueError(f"give state_v_first or its older name {older}, not both")
    return "vk" if kwargs.get(older, state_v_first) else "kv"


def refuse(**options: Any) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"q7x2 lacks flash-linear-attention's option {name}")
