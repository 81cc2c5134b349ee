"""The causal depthwise convolution."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from jaxtyping import Array, Float, Int

from pallas_kernels.common.slots import SlotIndices
from pallas_kernels.conv.backward import backward
from pallas_kernels.conv.forward import forward
from pallas_kernels.conv.pool import forward_in_pool
from q7x2_jax._core.checks import Spec, by_row, by_sequence, parents_by_row, sequences_in_row
from q7x2_jax._core.cost.work import Use, Work, size
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.common.pool import pool_arguments
from q7x2_jax._ops.common.segments import Segments
from q7x2_jax._ops.conv import checks, xla


def _cost(use: Use) -> Work:
    x, taps = use.arrays["x"], use.arrays["weight"].shape[-1]
    kind = "causal_conv1d/decode" if x.shape[-2] == 1 else "causal_conv1d"
    pool = "state" if "state" in use.arrays else "initial_state"
    return use.work(kind, size(x) * (2 * taps + 4), use.idle_slots(pool))


_declare = partial(declare, after={"weight": checks.columns}, cost=_cost)
_ROLES = {Role.ACTIVATION: "x"}


@_declare(
    checks.results,
    _ROLES,
    state_axes=lambda call: {"initial_state": checks.state_axes(call)},
    cost_variants=("decode",),
)
def causal_conv1d(
    x: Float[Array, "B T C"],
    weight: Float[Array, "C W"],
    bias: Float[Array, " C"] | None = None,
    *,
    initial_state: Float[Array, "sequences W-1 C"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Array, "*B offsets"] | None = None,
    parents: Int[Array, "*B parents"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    activation: Literal["silu"] | None = "silu",
    state_indices: Int[Array, " sequences"] | None = None,
    start_indices: Int[Array, " sequences"] | None = None,
    snapshot_at: Int[Array, " sequences"] | None = None,
    snapshot_indices: Int[Array, " sequences"] | None = None,
    state_layout: Literal["wc", "cw"] = "wc",
    num_drafts: int = 0,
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
        parents: Of a prefix tree, likewise. A window may reach through several ancestors.
        segment_ids: In place of `cu_seqlens`, likewise.
        activation: `"silu"` or None.
        state_indices: With them `initial_state` is a pool, as for `chunk_gated_delta_rule`.
        start_indices: Likewise.
        snapshot_at: Likewise.
        snapshot_indices: Likewise.
        state_layout: With `"cw"`, states and pools have the channels before the tokens.
        num_drafts: A pool's slots have so many further columns, for `causal_conv1d_update`'s
            speculative steps. This call leaves those as they are.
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
    run = partial(
        _run,
        conv if state_indices is None else conv_in_pool[state_layout],
        (segments.clear(x), weight, bias),
        SlotIndices(state_indices, start_indices, snapshot_at, snapshot_indices),
        parents=parents,
        parts=x.shape[2:],
        channels_first=state_layout == "cw",
        activation=activation,
        implementation=implementation,
    )
    return segments.call(run, initial_state, output_final_state)


@declare(checks.split_results, _ROLES, after={"weight": checks.taps}, is_private=True)
def causal_conv1d_split(
    x: Float[Array, "B T C"],
    weight: Float[Array, "C W"],
    bias: Float[Array, " C"] | None = None,
    *,
    parts: tuple[int, int, int],
    initial_state: Float[Array, "sequences W-1 C"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Array, "*B offsets"] | None = None,
    parents: Int[Array, "*B parents"] | None = None,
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
        split_conv if state_indices is None else split_conv_in_pool,
        (x, weight, bias),
        SlotIndices(state_indices, start_indices, snapshot_at, snapshot_indices),
        cu_seqlens=cu_seqlens,
        parents=parents,
        initial_state=initial_state,
        output_final_state=bool(output_final_state),
        parts=tuple(parts),
        activation=activation,
        implementation=implementation,
    )


@_declare(
    checks.update_results,
    _ROLES | {Role.STATE: "state", Role.ACCEPTED: "num_accepted_tokens"},
    state_axes=lambda call: {"state": checks.state_axes(call)},
)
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
    state_layout: Literal["wc", "cw"] = "wc",
    num_drafts: int = 0,
    num_accepted_tokens: Int[Array, " sequences"] | None = None,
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
        start_indices: As for `causal_conv1d`.
        state_layout: As for `causal_conv1d`.
        num_drafts: As for `causal_conv1d`.
        num_accepted_tokens: Makes this a speculative step of up to `num_drafts + 1` tokens, in one
            slot for each sequence. It goes on from so many tokens of that slot's last such step,
            or with 1 from the state that any other call left.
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
        conv_update if state_indices is None else conv_update_in_pool[state_layout],
        (x, weight, bias),
        (state_indices, start_indices, num_accepted_tokens),
        cu_seqlens=cu_seqlens,
        initial_state=state,
        output_final_state=True,
        parts=x.shape[2:],
        channels_first=state_layout == "cw",
        activation=activation,
        implementation=implementation,
    )


def _run(
    op: Op,
    inputs: tuple[Array, Array, Array | None],
    indices: tuple[Array | None, ...],
    *,
    cu_seqlens: Array | None,
    parents: Array | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    channels_first: bool = False,
    **options: Any,
) -> Any:
    """Binds `op` to x, the weight and the bias. Only one on a pool takes the indices."""

    def turned(state: Array | None) -> Array | None:
        return state.mT if channels_first and state is not None else state

    batch = inputs[0].shape[0]
    if Role.SLOTS in op.roles:
        rest = pool_arguments(batch, cu_seqlens, *indices)
        return op(*inputs, initial_state, *rest, channels_first=channels_first, **options)
    offsets, state = by_row(batch, cu_seqlens, turned(initial_state))
    rows = offsets, parents_by_row(batch, parents)
    *outputs, state = op(*inputs, state, *rows, final_state=output_final_state, **options)
    return *outputs, turned(by_sequence(state))


def _specs(
    x: Any,
    weight: Any,
    bias: Any,
    state: Any,
    offsets: Any,
    parents: Any,
    *,
    parts: Any,
    final_state: bool,
    **_: Any,
) -> list[Spec | None]:
    final = Spec((x.shape[0], sequences_in_row(offsets), weight.shape[1] - 1, x.shape[2]), x.dtype)
    return [*_output_specs(parts, x), final if final_state else None]


def _pool_specs(x: Any, weight: Any, bias: Any, pool: Any, *_: Any, parts: Any, **__: Any) -> Any:
    return [*_output_specs(parts, x), Spec(pool.shape, pool.dtype)]


def _output_specs(parts: tuple[int, ...], x: Any) -> list[Spec]:
    return [Spec((*x.shape[:2], size), x.dtype) for size in _local_parts(parts, x)]


def _local_parts(parts: tuple[int, ...], x: Any) -> tuple[int, ...]:
    """The widths of the outputs on this device, which may hold only some of x's channels."""
    return parts if len(parts) > 1 else x.shape[2:]


def _passes(*functions: Callable[..., Any]) -> Passes:
    """Wraps a forward and optionally a backward pass, to give them this device's `parts`."""

    def run(function: Callable[..., Any], x: Any, *rest: Any, parts: Any, **options: Any) -> Any:
        return function(x, *rest, parts=_local_parts(parts, x), **options)

    bound: list[Any] = [partial(run, function) for function in functions]
    return Passes(*bound)


def _pool_passes(function: Callable[..., Any], is_update: bool) -> Passes:
    """Groups the indices. An update's last one counts the accepted tokens."""

    def run(x: Any, weight: Any, bias: Any, pool: Any, offsets: Any, *rest: Any, **kw: Any) -> Any:
        *indices, accepted = rest if is_update else (*rest, None)
        return function(x, weight, bias, pool, offsets, SlotIndices(*indices), accepted, **kw)

    return _passes(run)


def _pool_op(function: Callable[..., Any], inputs: str, **traits: Any) -> Op:
    passes = partial(_pool_passes, is_update=function is causal_conv1d_update)
    implementations = {"xla": passes(xla.forward_in_pool), "triton": passes(forward_in_pool)}
    traits = {"separable": "c", "suffix": "_in_pool"} | traits
    return Op(function, inputs, specs=_pool_specs, implementations=implementations, **traits)


def _by_layout(function: Callable[..., Any], inputs: str, pool: str) -> dict[str, Op]:
    turned = {"axes": {pool: "p c columns"}, "suffix": "_in_turned_pool"}
    return {"wc": _pool_op(function, inputs), "cw": _pool_op(function, inputs, **turned)}


_op = partial(
    Op,
    separable="c",
    specs=_specs,
    implementations={"xla": _passes(xla.forward), "triton": _passes(forward, backward)},
)
_INPUTS = "x weight bias initial_state cu_seqlens"
_POOL_INPUTS = f"{_INPUTS} state_indices start_indices snapshot_at snapshot_indices"
_UPDATE_INPUTS = "x weight bias state cu_seqlens"

conv = _op(causal_conv1d, f"{_INPUTS} parents")
conv_in_pool = _by_layout(causal_conv1d, _POOL_INPUTS, "initial_state")
split_conv = _op(
    causal_conv1d, f"{_INPUTS} parents", outputs=(*["b t c"] * 3, "b n w-1 c"), suffix="_split"
)
split_conv_in_pool = _pool_op(
    causal_conv1d, _POOL_INPUTS, outputs=(*["b t c"] * 3, "p w-1 c"), suffix="_split_in_pool"
)
conv_update = _op(causal_conv1d_update, f"{_UPDATE_INPUTS} parents", axes={"parents": "b n"})
conv_update_in_pool = _by_layout(
    causal_conv1d_update,
    f"{_UPDATE_INPUTS} state_indices start_indices num_accepted_tokens",
    "state",
)
# For the Flax layer, whose pool holds q, k and v side by side for each key head.
conv_in_grouped_pool = _pool_op(
    causal_conv1d,
    _POOL_INPUTS,
    separable="h",
    axes={"x": "b t h", "weight": "h w", "initial_state": "p w-1 h size"},
    outputs=("b t h", "p w-1 h size"),
    suffix="_in_grouped_pool",
)
