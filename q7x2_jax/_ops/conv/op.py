"""The causal depthwise convolution."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from jaxtyping import Array, Float, Int

from pallas_kernels.conv.backward import backward
from pallas_kernels.conv.forward import forward
from pallas_kernels.conv.pool import forward_in_pool
from q7x2_jax._core.checks import (
    Sizes,
    Spec,
    by_row,
    by_sequence,
    check_segments_alone,
    sequences_in_row,
)
from q7x2_jax._core.cost.work import Use, Work, size
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.common.pool import pool_arguments
from q7x2_jax._ops.common.segments import Segments
from q7x2_jax._ops.conv import xla


def _results(sizes: Sizes, call: Any) -> tuple[Spec, Spec | None]:
    y = Spec(call.x.shape, call.x.dtype)
    if call.state_indices is not None:
        return y, Spec(call.initial_state.shape, call.initial_state.dtype)
    state = Spec((sizes["sequences"], sizes["W"] - 1, sizes["C"]), call.x.dtype)
    return y, state if call.output_final_state else None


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
    pool = "state" if "state" in use.arrays else "initial_state"
    return use.work(kind, size(x) * (2 * taps + 4), use.idle_slots(pool))


_declare = partial(declare, after={"weight": _check_taps})
_UPDATE_ROLES = {
    Role.ACTIVATION: "x",
    Role.STATE: "state",
    Role.OFFSETS: "cu_seqlens",
    Role.SLOTS: "state_indices",
    Role.STARTS: "start_indices",
}
_ROLES = _UPDATE_ROLES | {
    Role.STATE: "initial_state",
    Role.SNAPSHOT_AT: "snapshot_at",
    Role.SNAPSHOTS: "snapshot_indices",
}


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
    state_indices: Int[Array, " sequences"] | None = None,
    start_indices: Int[Array, " sequences"] | None = None,
    snapshot_at: Int[Array, " sequences"] | None = None,
    snapshot_indices: Int[Array, " sequences"] | None = None,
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
        state_indices: With them `initial_state` is a pool, as for `chunk_gated_delta_rule`.
        start_indices: Likewise.
        snapshot_at: Likewise.
        snapshot_indices: Likewise.
        implementation: `"triton"`, `"xla"`, or None for the fastest that fits.

    Returns:
        The output, and the final states or None, both in x's dtype. A pool keeps its own.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> x, weight = jnp.arange(4.0).reshape(1, 4, 1), jnp.array([[10.0, 1.0]])
        >>> q7x2_jax.causal_conv1d(x, weight, activation=None)[0].ravel().tolist()
        [0.0, 1.0, 12.0, 23.0]
    """
    segments = Segments.of(segment_ids, cu_seqlens)
    y, last = _run(
        (conv, conv_in_pool),
        (segments.clear(x), weight, bias, initial_state, segments.offsets),
        (state_indices, start_indices, snapshot_at, snapshot_indices),
        parts=x.shape[2:],
        final_state=bool(output_final_state),
        activation=activation,
        implementation=implementation,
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
    state_indices: Int[Array, " sequences"] | Int[Array, "sequences depth"] | None = None,
    start_indices: Int[Array, " sequences"] | None = None,
    snapshot_at: Int[Array, " sequences"] | None = None,
    snapshot_indices: Int[Array, " sequences"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[
    Float[Array, "B T _"],
    Float[Array, "B T _"],
    Float[Array, "B T _"],
    Float[Array, "sequences W-1 C"] | None,
]:
    """`causal_conv1d`, with the output written as three arrays of `parts` channels. Private."""
    return _run(
        (split_conv, split_conv_in_pool),
        (x, weight, bias, initial_state, cu_seqlens),
        (state_indices, start_indices, snapshot_at, snapshot_indices),
        parts=tuple(parts),
        final_state=bool(output_final_state),
        activation=activation,
        implementation=implementation,
    )


@_declare(_update_results, _UPDATE_ROLES, cost=_cost)
def causal_conv1d_update(
    x: Float[Array, "B T C"],
    state: Float[Array, "sequences W-1 C"],
    weight: Float[Array, "C W"],
    bias: Float[Array, " C"] | None = None,
    *,
    activation: Literal["silu"] | None = "silu",
    cu_seqlens: Int[Array, "*B offsets"] | None = None,
    state_indices: Int[Array, " sequences"] | Int[Array, "sequences depth"] | None = None,
    start_indices: Int[Array, " sequences"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "B T C"], Float[Array, "sequences W-1 C"]]:
    """The decoding form of `causal_conv1d`, for one token or a few.

    Args:
        x: The new tokens.
        state: The W−1 tokens before them, oldest first.
        weight: As for `causal_conv1d`.
        bias: As for `causal_conv1d`.
        activation: `"silu"` or None.
        cu_seqlens: As for `causal_conv1d`.
        state_indices: With them `state` is a pool, as for `recurrent_gated_delta_rule`.
        start_indices: Likewise.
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
    return _run(
        (conv_update, conv_update_in_pool),
        (x, weight, bias, state, cu_seqlens),
        (state_indices, start_indices),
        parts=x.shape[2:],
        final_state=True,
        activation=activation,
        implementation=implementation,
    )


def _run(
    ops: tuple[Op, Op], inputs: Any, indices: Any, *, final_state: bool, **options: Any
) -> Any:
    """Binds the first of `ops`, or with a pool the second."""
    x, weight, bias, state, cu_seqlens = inputs
    if indices[0] is not None:
        return ops[1](*inputs[:4], *pool_arguments(len(x), cu_seqlens, *indices), **options)
    offsets, state = by_row(x.shape[0], cu_seqlens, state)
    *outputs, state = ops[0](x, weight, bias, state, offsets, final_state=final_state, **options)
    return *outputs, by_sequence(state)


def _pool_specs(x: Any, weight: Any, bias: Any, pool: Any, *_: Any, parts: Any, **__: Any) -> Any:
    outputs = (Spec((*x.shape[:2], size), x.dtype) for size in _local_parts(parts, x))
    return [*outputs, Spec(pool.shape, pool.dtype)]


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
    specs=_specs,
    implementations={"xla": _passes(xla.forward), "triton": _passes(forward, backward)},
)
_pool_op = partial(
    _op,
    specs=_pool_specs,
    implementations={"xla": _passes(xla.forward_in_pool), "triton": _passes(forward_in_pool)},
    suffix="_in_pool",
)
_INPUTS = "x weight bias initial_state cu_seqlens"
_POOL_INPUTS = f"{_INPUTS} state_indices start_indices snapshot_at snapshot_indices"

conv = _op(causal_conv1d, _INPUTS)
conv_in_pool = _pool_op(causal_conv1d, _POOL_INPUTS)
split_conv = _op(causal_conv1d, _INPUTS, outputs=(*["b t c"] * 3, "b n w-1 c"), suffix="_split")
split_conv_in_pool = _pool_op(
    causal_conv1d, _POOL_INPUTS, outputs=(*["b t c"] * 3, "p w-1 c"), suffix="_split_in_pool"
)
conv_update = _op(causal_conv1d_update, "x weight bias state cu_seqlens")
conv_update_in_pool = _pool_op(
    causal_conv1d_update, "x weight bias state cu_seqlens state_indices start_indices"
)
# For the Flax layer, whose pool holds q, k and v side by side for each key head.
conv_in_grouped_pool = _pool_op(
    *(causal_conv1d, _POOL_INPUTS),
    separable="h",
    axes={"x": "b t h", "weight": "h w", "initial_state": "p w-1 h size"},
    outputs=("b t h", "p w-1 h size"),
    suffix="_in_grouped_pool",
)
