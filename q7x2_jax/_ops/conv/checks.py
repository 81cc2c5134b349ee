"""The convolutions' checks beyond their declared axes, and the specs of their results."""

from typing import Any

import numpy as np

from q7x2_jax._core.checks import Sizes, Spec, check_count, host_values
from q7x2_jax._core.pool_checks import sequence_lengths


def taps(sizes: Sizes, _: Any) -> None:
    if not 2 <= sizes["W"] <= 8:
        raise ValueError(f"weight must have from 2 to 8 taps, got W={sizes['W']}")


def columns(sizes: Sizes, call: Any) -> None:
    """Checks the taps, and sets the number of tokens in a state or a slot."""
    taps(sizes, call)
    check_count("num_drafts", call.num_drafts, least=0)
    if call.num_drafts and call.state_indices is None:
        raise ValueError("num_drafts is for a pool, and needs state_indices too")
    sizes["W-1"] = sizes["W"] - 1
    sizes["W-1+num_drafts"] = sizes["W-1"] + call.num_drafts


def state_axes(call: Any) -> str:
    tokens = "W-1+num_drafts" if call.num_drafts else "W-1"
    return f"sequences C {tokens}" if call.state_layout == "cw" else f"sequences {tokens} C"


def _results(call: Any, state_shape: tuple[int, ...]) -> tuple[Spec, Spec | None]:
    y = Spec(call.x.shape, call.x.dtype)
    if call.state_indices is not None:
        return y, Spec(call.initial_state.shape, call.initial_state.dtype)
    return y, Spec(state_shape, call.x.dtype) if call.output_final_state else None


def results(sizes: Sizes, call: Any) -> tuple[Spec, Spec | None]:
    return _results(call, sizes.shape(state_axes(call)))


def split_results(sizes: Sizes, call: Any) -> tuple[Spec | None, ...]:
    if len(call.parts) != 3 or sum(call.parts) != sizes["C"]:
        raise ValueError(
            f"parts must be three sizes that add up to C={sizes['C']}, got {call.parts}"
        )
    y, state = _results(call, (sizes["sequences"], sizes["W"] - 1, sizes["C"]))
    return *(Spec((*y.shape[:2], width), y.dtype) for width in call.parts), state


def update_results(sizes: Sizes, call: Any) -> tuple[Spec, Spec]:
    if call.num_accepted_tokens is not None:
        _check_speculation(sizes, call)
    dtype = call.x.dtype if call.state_indices is None else call.state.dtype
    return Spec(call.x.shape, call.x.dtype), Spec(call.state.shape, dtype)


def _check_speculation(sizes: Sizes, call: Any) -> None:
    slots, most = call.state_indices, call.num_drafts + 1
    if slots is None or len(slots.shape) > 1 or call.start_indices is not None:
        raise ValueError(
            "num_accepted_tokens needs state_indices with one slot for each sequence, and no "
            "start_indices"
        )
    sizes.integers("num_accepted_tokens", call.num_accepted_tokens, "sequences")
    if (slots := host_values(slots)) is None:
        return  # Which rows are padding is not known.
    counts = {
        "num_accepted_tokens must be from 1": (1, host_values(call.num_accepted_tokens)),
        "a speculative step's tokens must be from 0": (0, sequence_lengths(sizes, call.cu_seqlens)),
    }
    for rule, (least, values) in counts.items():
        if (
            values is not None
            and (is_bad := ((values < least) | (values > most)) & (slots >= 0)).any()
        ):
            raise ValueError(
                f"{rule} to num_drafts + 1 = {most}, got {values[is_bad][0]} for sequence "
                f"{np.argmax(is_bad)}"
            )
