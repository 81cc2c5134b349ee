"""The covers for the rule with one gate for a head."""

from typing import Any

from torch import Tensor

from torch_bridge import _ops as ops
from torch_bridge.fla._arguments import gates, refuse, run, state_layout, strength
from torch_bridge.fla._context import with_rule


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
        NotImplementedError: For `return_intermediate_states`, and a zigzag `cp_context`.

    Example:
        >>> import torch
        >>> from torch_bridge.fla import chunk_gated_delta_rule
        >>> x, gates = torch.ones(1, 5, 2, 16), torch.full((1, 5, 2), 0.5)
        >>> chunk_gated_delta_rule(x, x, x, -gates, gates, use_qk_l2norm_in_kernel=True)[0].shape
        torch.Size([1, 5, 2, 16])
    """

    def call(rule: Any) -> tuple[Tensor, Tensor | None]:
        refuse(return_intermediate_states=return_intermediate_states)
        a_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
        return run(
            rule,
            (q, k, v),
            q,
            **gates(g, v, kwargs.pop("use_gate_in_kernel", False), a_log, dt_bias),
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
    `transpose_state_layout`, and the chunked rules' hints, which have no effect.

    Raises:
        NotImplementedError: For `gk`, `gv`, and a `beta` for each channel.

    Example:
        >>> import torch
        >>> from torch_bridge.fla import fused_recurrent_gated_delta_rule
        >>> x = torch.ones(1, 1, 2, 16)
        >>> fused_recurrent_gated_delta_rule(x, x, x, output_final_state=True)[1].shape
        torch.Size([1, 2, 16, 16])
    """
    refuse(gk=gk, gv=gv)
    return run(
        ops.recurrent_gated_delta_rule,
        (q, k, v),
        v,
        **gates(g, v, use_gate_in_kernel, A_log, dt_bias),
        beta=strength(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        initial_state=initial_state,
        state_layout=state_layout(state_v_first, kwargs, cu_seqlens),
        scale=scale,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        normalize_qk=use_qk_l2norm_in_kernel,
    )
