"""The gated delta rule, cut along time. Each pass runs at full length once, after an exchange."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import RuleTokens
from q7x2_jax._core.part import Part
from q7x2_jax._core.relay import rule_starts
from torch_bridge import _ops as ops
from torch_bridge._core.dtypes import autocast
from torch_bridge._mixer import log_decay
from torch_bridge.parallel._agreement import Agreement, check_call


@torch.compiler.disable
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    group: "torch.distributed.ProcessGroup",
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    normalize_qk: bool = False,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    state_layout: Literal["kv", "vk"] = "kv",
    chunk_size: int = 64,
    implementation: Implementation | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`torch_bridge.chunk_gated_delta_rule` on rows whose tokens are spread over `group`'s ranks.

    Every rank must call it, and differentiate the same results. q, k, v, g, beta and the output are
    this rank's T tokens. `cu_seqlens` and the states are those of whole rows, and are the same on
    every rank. Gradients are those of the sum of the ranks' losses; for `initial_state`, `a_log`
    and `dt_bias`, each rank gets a share that is still to be summed.

    Raises:
        ValueError: On every rank, if another's arguments are bad or do not match.
    """
    call: dict[str, Any] = {"q": autocast(q), "k": autocast(k), "v": autocast(v)}
    call |= {"g": g, "beta": beta, "scale": scale, "normalize_qk": normalize_qk}
    call |= {"initial_state": initial_state, "output_final_state": output_final_state}
    call |= {"a_log": a_log, "dt_bias": dt_bias, "lower_bound": lower_bound}
    call |= {"cu_seqlens": cu_seqlens, "state_layout": state_layout, "chunk_size": chunk_size}
    call["implementation"] = implementation
    with Agreement(group, q) as agreement:
        check_call("chunk_gated_delta_rule", agreement.ranks, call)
        agreement.compare(call)
    return mix(agreement.ranks.part(q, cu_seqlens), **call)


@torch.compiler.disable
def mix(
    part: Part,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Any = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    state_layout: str = "kv",
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The rule on checked arguments. The part's offsets stand in for `cu_seqlens`."""
    q, k, v = map(autocast, (q, k, v))  # The backward pass needs the tensors that the op gets.
    if part.offsets is not None and (a_log is not None or part.unmasked is not None):
        index, offsets = torch.arange(part.length, device=g.device), part.offsets
        real = (offsets[:, :1] <= index) & (index < offsets[:, -1:])
        g = part.where(real, g, 0)  # A NaN in padding would reach the parameters' gradients.
    if a_log is not None:  # Done once here, since both the summaries and the rule read the decays.
        g = log_decay(g, a_log, dt_bias, lower_bound)
    if part.unmasked is not None:  # The state passes through such padding unchanged.
        g, beta = part.where(real, g, 0), part.where(real, beta, 0)
        part = replace(part, unmasked=None)

    tokens, rows = RuleTokens(q, k, v, g, beta), (q.shape[0], part.bounds.shape[1] - 1)
    is_cut, starts = part.peers.count > 1 and v.numel() > 0 and rows[1] > 0, None
    if initial_state is not None:
        starts = (initial_state.mT if state_layout == "vk" else initial_state).float()
        starts = starts.unflatten(0, rows)
    if is_cut:
        found = _starts(part, tokens, starts, options)
        starts = found if starts is None else part.where(part.entering, found, starts)
    out, final = ops.chunk_gated_delta_rule(
        **tokens._asdict(),
        initial_state=None if starts is None else starts.flatten(0, 1),
        output_final_state=is_cut or output_final_state,
        cu_seqlens=part.offsets,
        **options,
    )
    final = None if final is None else final.unflatten(0, rows)
    if is_cut:
        out, final = _Ends.apply(part, options, out, final, q, k, g, beta)
    if final is None or not output_final_state:
        return out, None
    final = part.finals(final).flatten(0, 1)
    return out, final.mT.contiguous() if state_layout == "vk" else final


@torch.no_grad()
def _starts(part: Part, tokens: RuleTokens[Tensor], given: Tensor | None, options: Any) -> Tensor:
    summary = ops.rule_summary(
        **tokens._asdict(), cu_seqlens=part.offsets, reverse=part.reverse, **options
    )
    return rule_starts(part, given, *summary)


class _Ends(torch.autograd.Function):
    """Hands on the rule's results, and gives its final states the later ranks' gradients."""

    @staticmethod
    def forward(
        ctx: Any, part: Part, options: Any, out: Tensor, final: Tensor, *tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.part, ctx.options = part, options
        ctx.save_for_backward(*tokens)
        return out.detach(), final.detach()  # Views could not be changed in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        q, k, g, beta = ctx.saved_tensors
        with torch.autocast(q.device.type, enabled=False):
            tokens = RuleTokens(q, k, d_out, g, beta)
            d_ends = _starts(ctx.part.reversed(), tokens, d_final, ctx.options)
        return None, None, d_out, d_ends, None, None, None, None
