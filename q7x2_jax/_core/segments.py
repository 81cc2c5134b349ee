"""Segment ids beside a state for each row, for JAX arrays and torch tensors alike.

Ids become offsets for as many sequences as a row has tokens, and a state for each would not fit. So
a row's first sequence and its last get a call each, with one state, and those between them a call
with none. Each call gives 0 for the others' tokens.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any


def with_row_states(
    xp: ModuleType,
    op: Callable[..., Any],
    *args: Any,
    cu_seqlens: Any,
    initial_state: Any = None,
    output_final_state: bool = False,
    **options: Any,
) -> Any:
    """Calls `op` on the ids' offsets, from the state of a row's first sequence to its last's."""
    run, offsets, keeps = partial(op, *args, **options), cu_seqlens, output_final_state
    if initial_state is None and not keeps:
        return run(cu_seqlens=offsets)

    def alone(start: Any, end: Any, state: Any) -> Any:
        bounds = xp.concatenate([start, end], 1)
        return run(cu_seqlens=bounds, initial_state=state, output_final_state=keeps)

    start, end = offsets[:, :1], offsets[:, -1:]
    if offsets.shape[1] <= 2:
        return alone(start, end, initial_state)
    second, last = offsets[:, 1:2], end
    *outputs, final = alone(start, second, initial_state)
    parts = [outputs]
    if keeps:
        last = xp.amax(xp.where(offsets < end, offsets, 0), 1)[:, None].clip(second)
        *outputs, of_last = alone(last, end, None)
        final = xp.where((last < end).reshape(-1, *[1] * (final.ndim - 1)), of_last, final)
        parts.append(outputs)
    *outputs, _ = run(cu_seqlens=offsets.clip(second, last))
    return *(sum(others, x) for x, *others in zip(outputs, *parts, strict=True)), final
