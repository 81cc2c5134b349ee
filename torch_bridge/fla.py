"""The gated delta rule with the signatures of flash-linear-attention 0.6.

Replace `from fla.ops.gated_delta_rule import ...` by `from torch_bridge.fla import ...`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_bridge import _ops as ops

__all__ = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]

# What transformers hands on from a model's call to each of its layers. The layer itself turns the
# packing among them into `cu_seqlens`.
_PASSING_THROUGH = {
    *("use_cache", "cache_position", "num_items_in_batch", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
    *("cu_seq_lens_k", "max_length_q", "max_length_k", "position_ids"),
}


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`torch_bridge.chunk_gated_delta_rule` under FLA's argument names.

    `kwargs` may hold `chunk_size`, `use_gate_in_kernel`, `A_log`, `dt_bias` and
    `transpose_state_layout`. `cu_seqlens_cpu`, `chunk_indices`, `disable_recompute`, `use_graph`
    and `max_num_seqs` only steer FLA's launches, and have no effect.

    Raises:
        NotImplementedError: For `cp_context` and `return_intermediate_states`.

    Example:
        >>> import torch
        >>> from torch_bridge.fla import chunk_gated_delta_rule
        >>> x, gates = torch.ones(1, 5, 2, 16), torch.full((1, 5, 2), 0.5)
        >>> chunk_gated_delta_rule(x, x, x, -gates, gates, use_qk_l2norm_in_kernel=True)[0].shape
        torch.Size([1, 5, 2, 16])
    """
    _refuse(
        cp_context=cp_context is not None, return_intermediate_states=return_intermediate_states
    )
    chunk_size = kwargs.pop("chunk_size", 64)
    a_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    return _run(
        ops.chunk_gated_delta_rule,
        (q, k, v),
        like=q,
        g=_log_decay(g, v, kwargs.pop("use_gate_in_kernel", False), a_log, dt_bias),
        beta=_strength(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        state=initial_state,
        values_first=_values_first(state_v_first, _own_keywords(kwargs, cu_seqlens)),
        scale=scale,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        normalize_qk=use_qk_l2norm_in_kernel,
        chunk_size=chunk_size,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`torch_bridge.recurrent_gated_delta_rule` under FLA's argument names.

    Without `g` nothing decays, and `beta` is 1 by default. `kwargs` may hold
    `transpose_state_layout`.

    Raises:
        NotImplementedError: For `gk`, `gv`, and a `beta` for each channel.

    Example:
        >>> import torch
        >>> from torch_bridge.fla import fused_recurrent_gated_delta_rule
        >>> x = torch.ones(1, 1, 2, 16)
        >>> fused_recurrent_gated_delta_rule(x, x, x, output_final_state=True)[1].shape
        torch.Size([1, 2, 16, 16])
    """
    _refuse(gk=gk is not None, gv=gv is not None)
    if isinstance(beta, Tensor) and beta.ndim == 4:
        raise NotImplementedError("q7x2 has one beta for a head, and got one for each channel")
    return _run(
        ops.recurrent_gated_delta_rule,
        (q, k, v),
        like=v,
        g=_log_decay(g, v, use_gate_in_kernel, A_log, dt_bias),
        beta=_strength(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        state=initial_state,
        values_first=_values_first(state_v_first, _own_keywords(kwargs, cu_seqlens)),
        scale=scale,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        normalize_qk=use_qk_l2norm_in_kernel,
    )


def _run(
    rule: Callable[..., Any],
    qkv: tuple[Tensor, Tensor, Tensor],
    *,
    like: Tensor,
    state: Tensor | None,
    values_first: bool,
    **arguments: Any,
) -> tuple[Tensor, Tensor | None]:
    if values_first and state is not None:
        state = state.mT
    """Takes the dtypes as they come, as FLA does, and gives the output in that of `like`."""
    q, k, v = qkv
    if all(isinstance(x, Tensor) and x.is_floating_point() for x in qkv):
        common = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
        qkv = q.to(common), k.to(common), v.to(common)
    with torch.autocast("cuda" if getattr(v, "is_cuda", False) else "cpu", enabled=False):
        out, final = rule(*qkv, initial_state=state, **arguments)
    return out.to(
        like.dtype
    ), final.mT.contiguous() if values_first and final is not None else final


def _log_decay(
    g: Tensor | None, v: Tensor, raw: bool, a_log: Tensor | None, dt_bias: Tensor | None
) -> Tensor:
    if not raw:
        return v.new_zeros(v.shape[:3], dtype=torch.float32) if g is None else g
    if g is None or a_log is None:
        raise ValueError(f"use_gate_in_kernel needs {'g' if g is None else 'A_log'}, got None")
    for name, parameter in (("A_log", a_log), ("dt_bias", dt_bias)):
        if parameter is not None and parameter.shape != g.shape[-1:]:
            raise ValueError(
                f"{name} must have shape [Hv={g.shape[-1]}], got {list(parameter.shape)}"
            )
    step = g.float() if dt_bias is None else g.float() + dt_bias.float()
    return -a_log.float().exp() * functional.softplus(step)


def _strength(beta: Tensor | None, v: Tensor, raw: bool, doubled: bool) -> Tensor:
    if doubled and not raw:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel=True")
    if beta is None:
        beta = v.new_ones(v.shape[:3], dtype=torch.float32)
    if raw:
        beta = beta.float().sigmoid()
    return 2 * beta if doubled else beta


def _own_keywords(kwargs: dict[str, Any], cu_seqlens: Tensor | None) -> dict[str, Any]:
    """Leaves out the keywords that cannot change the result."""
    is_idle = {
        "head_first": not kwargs.get("head_first"),
        "is_causal": kwargs.get("is_causal") is not False,
    }
    is_idle["seq_idx"] = kwargs.get("seq_idx") is None or cu_seqlens is not None
    return {
        name: x for name, x in kwargs.items() if not is_idle.get(name, name in _PASSING_THROUGH)
    }


def _values_first(state_v_first: bool, rest: dict[str, Any]) -> bool:
    """Whether states are `[V, K]`. `rest` holds the keywords that nothing else has taken."""
    older = "transpose_state_layout"
    if unknown := [name for name in rest if name != older]:
        raise TypeError(f"got unexpected keyword arguments: {', '.join(unknown)}")
    if state_v_first and older in rest:
        raise ValueError(f"give state_v_first or its older name {older}, not both")
    return rest.get(older, state_v_first)


def _refuse(**given: bool) -> None:
    for name, is_given in given.items():
        if is_given:
            raise NotImplementedError(f"q7x2 lacks flash-linear-attention's option {name}")
