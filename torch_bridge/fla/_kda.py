"""The covers for Kimi delta attention, the rule with a gate for each channel."""

from typing import Any

from torch import Tensor

from torch_bridge import _ops as ops
from torch_bridge.fla._arguments import gates, refuse, run, state_layout, strength
from torch_bridge.fla._context import with_rule


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`torch_bridge.chunk_gated_delta_rule` with `g: [B, T, Hv, K]`, under FLA's argument names.

    `kwargs` may hold `chunk_size`, `A_log`, `dt_bias` and `transpose_state_layout`. Any gate is
    safe here, so `safe_gate` has no effect. Nor have `disable_recompute`, `cu_seqlens_cpu`,
    `use_graph` and `max_num_seqs`, which only steer FLA's launches.

    Raises:
        NotImplementedError: For `return_intermediate_states`, and a zigzag `cp_context`.

    Example:
        >>> import torch
        >>> from torch_bridge.fla import chunk_kda
        >>> x, beta = torch.ones(1, 5, 2, 16), torch.full((1, 5, 2), 0.5)
        >>> chunk_kda(x, x, x, -x, beta, use_qk_l2norm_in_kernel=True)[0].shape
        torch.Size([1, 5, 2, 16])
    """

    def call(rule: Any) -> tuple[Tensor, Tensor | None]:
        refuse(return_intermediate_states=return_intermediate_states)
        if safe_gate and use_gate_in_kernel and lower_bound is None:
            raise ValueError("safe_gate with use_gate_in_kernel needs a lower_bound, got None")
        a_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
        return run(
            rule,
            (q, k, v),
            q,
            **gates(g, v, use_gate_in_kernel, a_log, dt_bias, lower_bound),
            beta=strength(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval),
            initial_state=initial_state,
            state_layout=state_layout(state_v_first, kwargs, cu_seqlens),
            scale=scale,
            output_final_state=output_final_state,
            cu_seqlens=cu_seqlens,
            normalize_qk=use_qk_l2norm_in_kernel,
            chunk_size=kwargs.get("chunk_size", 64),
        )

    return with_rule(cp_context, q, call)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`torch_bridge.recurrent_gated_delta_rule` with `g: [B, T, Hv, K]`, under FLA's names.

    `kwargs` may hold `transpose_state_layout`, and the chunked rules' hints, which have no effect.

    Example:
        >>> import torch
        >>> from torch_bridge.fla import fused_recurrent_kda
        >>> x, beta = torch.ones(1, 1, 2, 16), torch.ones(1, 1, 2)
        >>> fused_recurrent_kda(x, x, x, -x, beta, output_final_state=True)[1].shape
        torch.Size([1, 2, 16, 16])
    """
    return run(
        ops.recurrent_gated_delta_rule,
        (q, k, v),
        v,
        **gates(g, v, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        beta=strength(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        initial_state=initial_state,
        state_layout=state_layout(state_v_first, kwargs, cu_seqlens),
        scale=scale,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        normalize_qk=use_qk_l2norm_in_kernel,
    )
