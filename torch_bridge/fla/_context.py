"""FLA's `cp_context`, which describes one rank's part of a row that is cut along time.

Its offsets are the rank's own. `is_first_rank` says that the first of its sequences starts here,
and `is_last_rank` that the last one ends here.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from q7x2_jax._core.part import Part
from torch_bridge import _ops as ops
from torch_bridge._masks import check_beside
from torch_bridge.parallel._agreement import Agreement, check_call
from torch_bridge.parallel._rule import mix

Results = tuple[Tensor, Tensor | None]


def context_obstacle(context: Any) -> str | None:
    """What q7x2 lacks to serve it, if anything."""
    if (layout := getattr(context, "layout", "contiguous")) != "contiguous":
        return f"q7x2 takes a cp_context with the layout 'contiguous', got {layout!r}"
    if getattr(context, "pre_num_ranks_dev", None) is not None:
        return "q7x2 takes no cp_context that is made for CUDA graphs, with pre_num_ranks_dev"
    return None


def with_rule(context: Any, q: Tensor, call: Callable[[Callable[..., Any]], Results]) -> Results:
    """`call(rule)`, with a chunked rule that runs across the context's ranks, if there is one."""
    return call(ops.chunk_gated_delta_rule) if context is None else _in_context(context, q, call)


@torch.compiler.disable
def _in_context(context: Any, q: Tensor, call: Callable[[Callable[..., Any]], Results]) -> Results:
    if not hasattr(context, "is_first_rank"):
        raise TypeError(f"cp_context must be FLA's FLACPContext, got {type(context).__name__}")
    if reason := context_obstacle(context):
        raise NotImplementedError(reason)
    if context.group is None:  # FLA then reads only the offsets.
        own, rule = {"cu_seqlens": context.cu_seqlens}, ops.chunk_gated_delta_rule
        return call(lambda *qkv, **others: rule(*qkv, **others | own))
    with Agreement(context.group, q) as agreement:
        return call(partial(_rule, context, agreement))


def _rule(context: Any, agreement: Agreement, q: Tensor, k: Tensor, v: Tensor, **call: Any) -> Any:
    call = {"q": q, "k": k, "v": v} | call | {"cu_seqlens": None}
    if call["initial_state"] is not None or call["output_final_state"]:
        raise ValueError("cp_context goes with neither initial_state nor output_final_state")
    check_call("chunk_gated_delta_rule", agreement.ranks, call)
    offsets, (batch, length) = context.cu_seqlens, q.shape[:2]
    check_beside("cp_context.cu_seqlens", offsets, q)
    known = (offsets if context.cu_seqlens_cpu is None else context.cu_seqlens_cpu).tolist()
    if batch != 1 or known[:1] + known[-1:] != [0, length] or known != sorted(known):
        raise ValueError(
            f"cp_context is for one row with the offsets {known}, got {batch} of {length} tokens"
        )
    rank, last = agreement.ranks.rank(), agreement.ranks.count - 1
    goes_on = rank > 0 and not context.is_first_rank, rank < last and not context.is_last_rank
    if any(left[1] != right[0] for left, right in pairwise(agreement.compare(call, goes_on))):
        raise ValueError("cp_context must be built from the same cu_seqlens on every rank")
    # Any bound outside the part marks a sequence that crosses its edge.
    inner = functional.pad(offsets[None, 1:-1].int(), (1, 0), value=-int(goes_on[0]))
    bounds = functional.pad(inner, (0, 1), value=length + goes_on[1])
    refused = bounds.new_zeros(1, dtype=torch.bool)
    return mix(Part(bounds, refused, agreement.ranks, length, is_packed=True), **call)
