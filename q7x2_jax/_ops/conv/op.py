"""The causal depthwise convolution."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from jaxtyping import Array, Float, Int

from pallas_kernels.conv.backward import backward
from pallas_kernels.conv.forward import forward
from q7x2_jax._core.checks import (
    Sizes,
    Spec,
    as_int32,
    by_row,
    by_sequence,
    check_segments_alone,
    sequences_in_row,
)
from q7x2_jax._core.cost.work import Use, Work, size
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.common.segments import Segments
from q7x2_jax._ops.conv import xla


def _results(sizes: Sizes, call: Any) -> tuple[Spec, Spec | None]:
    state = Spec((sizes["sequences"], sizes["W"] - 1, sizes["C"]), call.x.dtype)
    return Spec(call.x.shape, call.x.dtype), state if call.output_final_state else None


def _segmented_results(sizes: Sizes, call: Any) -> tuple[Spec, Spec | None]:
    check_segments_alone(
        call.segment_ids, call.cu_seqlens, call.initial_state, call.output_final_state
    )
    return _results(sizes, call)


def _split_results(sizes: Sizes, call: Any) -> tuple[Spec | None, ...]:
    if len(call.parts) != 3 or sum(call.parts) != sizes["C"]:
        raise ValueError(
            f"parts must be three sizes that add up to C={sizes['C']}, got {call.parts}"
        )
    y, state = _results(sizes, call)
    return *(Spec((*y.shape[:2], width), y.dtype) for width in call.parts), state


def _update_results(sizes: Sizes, call: Any) -> tuple[Spec, Spec]:
    dtype = call.x.dtype if call.state_indices is None else call.state.dtype
    return Spec(call.x.shape, call.x.dtype), Spec(call.state.shape, dtype)


def _check_taps(sizes: Sizes, _: Any) -> None:
    if not 2 <= sizes["W"] <= 8:
        raise ValueError(f"weight must have from 2 to 8 taps, got W={sizes['W']}")


def _cost(use: Use) -> Work:
    x, taps = use.arrays["x"], use.arrays["weight"].shape[-1]
    kind = "causal_conv1d/decode" if x.shape[-2] == 1 else "causal_conv1d"
    return use.work(kind, size(x) * (2 * taps + 4), 2 * use.unread_rows("state", "state_indices"))


_declare = partial(declare, after={"weight": _check_taps})
_ROLES = {Role.ACTIVATION: "x", Role.STATE: "initial_state", Role.OFFSETS: "cu_seqlens"}


@_declare(
    _segmented_results, _ROLES | {Role.IDS: "segment_ids"}, cost=_cost, cost_variants=("decode",)
)
def causal_conv1d(
    x: Float[Array, "B T C"],
    weight: Float[Array, "C W"],
    bias: Float[Array, " C"] | None = None,
    *,
    initial_state: Float[Array, "sequences W-1 C"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Array, "*B offsets"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    activation: Literal["silu"] | None = "silu",
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "B T C"], Float[Array, "sequences W-1 C"] | None]:
    """A depthwise convolution over each token and the W−1 before it.

    Args:
        x: The tokens.
        weight: W is from 2 to 8, and the last tap is on the current token.
        bias: Added before the activation.
        initial_state: The W−1 tokens before each sequence, oldest first; 0 by default.
        output_final_state: Whether to return each sequence's last W−1 tokens. Where it has fewer,
            the older ones come from its initial state.
        cu_seqlens: Offsets of packed sequences, as for `chunk_gated_delta_rule`.
        segment_ids: In place of `cu_seqlens`, likewise.
        activation: `"silu"` or None.
        implementation: `"triton"`, `"xla"`, or None for the fastest that fits.

    Returns:
        The output, and the final states or None, both in x's dtype.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> x, weight = jnp.arange(4.0).reshape(1, 4, 1), jnp.array([[10.0, 1.0]])
        >>> q7x2_jax.causal_conv1d(x, weight, activation=None)[0].ravel().tolist()
        [0.0, 1.0, 12.0, 23.0]
    """
    options = {"activation": activation, "implementation": implementation}
    segments = Segments.of(segment_ids, cu_seqlens)
    inputs = segments.clear(x), weight, bias, initial_state, segments.offsets
    y, last = _run(
        conv, *inputs, parts=x.shape[2:], final_state=bool(output_final_state), **options
    )
    return segments.clear(y), last


@_declare(_split_results, _ROLES, is_private=True)
def causal_conv1d_split(
    x: Float[Array, "B T C"],
    weight: Float[Array, "C W"],
    bias: Float[Array, " C"] | None = None,
    *,
    parts: tuple[int, int, int],
    initial_state: Float[Array, "sequences W-1 C"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Array, "*B offsets"] | None = None,
    activation: Literal["silu"] | None = "silu",
    implementation: Implementation | None = None,
) -> tuple[
    Float[Array, "B T _"],
    Float[Array, "B T _"],
    Float[Array, "B T _"],
    Float[Array, "sequences W-1 C"] | None,
]:
    """`causal_conv1d`, with the output written as three arrays of `parts` channels. Private."""
    options = {"activation": activation, "implementation": implementation}
    inputs = x, weight, bias, initial_state, cu_seqlens
    return _run(
        split_conv, *inputs, parts=tuple(parts), final_state=bool(output_final_state), **options
    )


@_declare(
    _update_results,
    {Role.ACTIVATION: "x", Role.STATE: "state", Role.SLOTS: "state_indices"},
    cost=_cost,
    token_axes=1,
)
def causal_conv1d_update(
    x: Float[Array, "B T C"],
    state: Float[Array, "B W-1 C"],
    weight: Float[Array, "C W"],
    bias: Float[Array, " C"] | None = None,
    *,
    activation: Literal["silu"] | None = "silu",
    state_indices: Int[Array, " B"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "B T C"], Float[Array, "B W-1 C"]]:
    """The decoding form of `causal_conv1d`, for one token or a few.

    Args:
        x: The new tokens.
        state: The W−1 tokens before them, oldest first.
        weight: As for `causal_conv1d`.
        bias: As for `causal_conv1d`.
        activation: `"silu"` or None.
        state_indices: A slot for each row. `state` is then a pool `[P, W−1, C]`, under the rules of
            `recurrent_gated_delta_rule`.
        implementation: `"triton"`, `"xla"`, or None for the fastest that fits.

    Returns:
        The output, and the new state in x's dtype or the pool in its own.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> x, state, weight = jnp.full((1, 1, 1), 4.0), jnp.full((1, 1, 1), 3.0), jnp.ones((1, 2))
        >>> y, state = q7x2_jax.causal_conv1d_update(x, state, weight, activation=None)
        >>> y.item(), state.item()
        (7.0, 4.0)
    """
    options: dict[str, Any] = {"activation": activation, "implementation": implementation}
    options |= {"parts": x.shape[2:], "final_state": True}
    if state_indices is None:
        return _run(conv_update, x, weight, bias, state, None, **options)
    return conv_in_pool(
        x, weight, bias, state, *by_row(len(x), None, as_int32(state_indices)), **options
    )


def _run(
    op: Op, x: Any, weight: Any, bias: Any, state: Any, cu_seqlens: Any, **options: Any
) -> Any:
    offsets, state = by_row(x.shape[0], cu_seqlens, state)
    *outputs, state = op(x, weight, bias, state, offsets, **options)
    return *outputs, by_sequence(state)


def _specs(
    x: Any,
    weight: Any,
    bias: Any,
    state: Any,
    offsets: Any,
    *,
    parts: Any,
    final_state: bool,
    **_: Any,
) -> list[Spec | None]:
    batch, length, channels = x.shape
    final = Spec((batch, sequences_in_row(offsets), weight.shape[1] - 1, channels), x.dtype)
    return [
        *(Spec((batch, length, size), x.dtype) for size in _local_parts(parts, x)),
        final if final_state else None,
    ]


def _local_parts(parts: tuple[int, ...], x: Any) -> tuple[int, ...]:
    """The widths of the outputs on this device, which may hold only some of x's channels."""
    return parts if len(parts) > 1 else x.shape[2:]


def _passes(*functions: Callable[..., Any]) -> Passes:
    """Wraps a forward and optionally a backward pass, to give them this device's `parts`."""

    def run(function: Callable[..., Any], x: Any, *rest: Any, parts: Any, **options: Any) -> Any:
        return function(x, *rest, parts=_local_parts(parts, x), **options)

    bound: list[Any] = [partial(run, function) for function in functions]
    return Passes(*bound)


_op = partial(
    Op,
    separable="c",
    axes={"cu_seqlens": "b offsets"},
    specs=_specs,
    implementations={"xla": _passes(xla.forward), "triton": _passes(forward, backward)},
)
conv = _op(causal_conv1d, "x weight bias initial_state cu_seqlens")
split_conv = _op(
    causal_conv1d,
    "x weight bias initial_state cu_seqlens",
    outputs=(*["b t c"] * 3, "b n w-1 c"),
    suffix="_split",
)
conv_update = _op(causal_conv1d_update, "x weight bias state cu_seqlens")
conv_in_pool = _op(
    causal_conv1d_update,
    "x weight bias state cu_seqlens state_indices",
    specs=lambda x, weight, bias, pool, *_, **__: [Spec(y.shape, y.dtype) for y in (x, pool)],
    implementations={"xla": _passes(xla.forward_in_pool), "triton": _passes(forward)},
    suffix="_in_pool",
)
