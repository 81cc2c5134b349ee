"""Checks a layer's call on all ranks, and finds this rank's part of its rows and their padding."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from q7x2_jax._core.checks import Sizes, check_mask_shape, check_mask_without_cache
from q7x2_jax._core.part import Part
from torch_bridge._masks import Padding, check_beside
from torch_bridge.parallel._agreement import Agreement
from torch_bridge.parallel._ranks import Ranks


@torch.compiler.disable
def spread(
    layer: nn.Module, group: Any, check: Callable[[], None], x: Tensor, **call: Any
) -> tuple[Part, Padding]:
    """`check` makes the checks of a call without a group, and `call` holds its other arguments."""
    mask, offsets, cache = call["attention_mask"], call["cu_seqlens"], call.pop("cache")
    with Agreement(group, x) as agreement:
        ranks = agreement.ranks
        for name in ("segment_ids", "state_indices", "parents"):
            if call[name] is not None:
                raise ValueError(f"{name} and group cannot both be given")
        check()
        if offsets is not None:
            Sizes(B=x.shape[0], T=ranks.count * x.shape[1]).packing(offsets.cpu().numpy())
        if mask is not None:
            mask = _own_columns(ranks, mask, x, has_cache=cache is not None)
        call |= dict(zip(("cache.conv", "cache.recurrent"), cache or (), strict=False))
        call |= {"x": x, "the layer": layer.extra_repr()} | dict(layer.named_parameters())
        agreement.compare(call)

    part = ranks.part(x, offsets)
    if mask is None:
        return part, Padding() if part.offsets is None else Padding.of_offsets(part.offsets, x)
    # A part may be all padding, so only the whole mask tells whether its values have a meaning.
    first, total = ranks.rank() * part.length, ranks.count * part.length
    mask = ranks.sum(functional.pad(mask.float(), (first, total - first - part.length))).to(mask)
    whole = Padding.of_mask(mask, mask)
    assert whole.real is not None
    padding = Padding.of_mask(whole.real[:, first : first + part.length, 0], x)
    return replace(part, unmasked=padding.offsets), padding._replace(refused=whole.refused)


def _own_columns(ranks: Ranks, mask: Tensor, x: Tensor, has_cache: bool) -> Tensor:
    """Of a mask that is cut like x, or is whole."""
    check_beside("attention_mask", mask, x)
    (batch, length), columns = x.shape[:2], mask.shape[-1]
    check_mask_shape(mask.shape, batch, length)
    total = ranks.count * length
    if length < columns < total:
        raise ValueError(
            f"with group, attention_mask must have this rank's {length} columns, or the whole "
            f"rows' {total}, got {columns}"
        )
    if not has_cache:
        check_mask_without_cache(columns, total)
    first = 0 if columns == length else columns - total + ranks.rank() * length
    return mask.detach().flatten(1)[:, first : first + length]
