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
    as_arrays,
    as_int32,
    by_row,
    check_choice,
    check_flag,
    sequences_in_row,
)
from q7x2_jax._core.dispatch import Implementation, Passes, check_implementation
from q7x2_jax._core.primitive import Op
from q7x2_jax._core.refusals import screen_offsets
from q7x2_jax._ops.conv import xla


def causal_conv1d(
    x: Float[Array, "B T C"],
    weight: Float[Array, "C W"],
    bias: Float[Array, " C"] | None = None,
    *,
    initial_state: Float[Array, "sequences W-1 C"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Array, "*B offsets"] | None = None,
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
    x, weight, bias, initial_state = as_arrays(x, weight, bias, initial_state)
    options: dict[str, Any] = {"activation": activation, "implementation": implementation}
    _, final = describe(
        x,
        weight,
        bias,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        **options,
    )
    return _run(conv, (x, weight, bias), initial_state, cu_seqlens, final, x.shape[2:], **options)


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
    options: dict[str, Any] = {"activation": activation, "implementation": implementation}
    *_, final = describe_split(
        x,
        weight,
        bias,
        parts=parts,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        **options,
    )
    return _run(split_conv, (x, weight, bias), initial_state, cu_seqlens, final, parts, **options)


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
    x, state, weight, bias = as_arrays(x, state, weight, bias)
    options: dict[str, Any] = {"activation": activation, "implementation": implementation}
    _, final = describe_update(x, state, weight, bias, state_indices=state_indices, **options)
    if state_indices is None:
        return _run(conv_update, (x, weight, bias), state, None, final, x.shape[2:], **options)
    inputs = x, weight, bias, state, *by_row(x.shape[0], None, as_int32(state_indices))
    return conv_in_pool(*inputs, parts=x.shape[2:], final_state=True, **options)


def _run(
    op: Op, inputs: Any, state: Any, cu_seqlens: Any, final: Spec | None, parts: Any, **options: Any
) -> Any:
    offsets, state = by_row(inputs[0].shape[0], cu_seqlens, state)
    *outputs, state = op(
        *inputs, state, offsets, parts=tuple(parts), final_state=final is not None, **options
    )
    return *outputs, None if final is None else state.reshape(final.shape)


def describe(
    x: Any,
    weight: Any,
    bias: Any,
    *,
    initial_state: Any,
    output_final_state: bool,
    **arguments: Any,
) -> tuple[Spec, Spec | None]:
    """Checks the arguments of `causal_conv1d`, and gives its results' shapes."""
    sizes = _check(x, weight, bias, **arguments)
    check_flag("output_final_state", output_final_state)
    if initial_state is not None:
        sizes.floats("initial_state", initial_state, "sequences W-1 C")
    state = Spec(sizes.shape("sequences W-1 C"), x.dtype)
    return Spec(x.shape, x.dtype), state if output_final_state else None


def describe_split(x: Any, *arrays: Any, parts: Any, **arguments: Any) -> tuple[Spec | None, ...]:
    """Checks the arguments of `causal_conv1d_split`, and gives its results' shapes."""
    _, state = describe(x, *arrays, **arguments)
    if len(parts) != 3 or sum(parts) != x.shape[2]:
        raise ValueError(f"parts must be three sizes that add up to C={x.shape[2]}, got {parts}")
    return *(Spec((*x.shape[:2], size), x.dtype) for size in parts), state


def describe_update(
    x: Any, state: Any, weight: Any, bias: Any, *, state_indices: Any, **arguments: Any
) -> tuple[Spec, Spec]:
    """Checks the arguments of `causal_conv1d_update`, and gives its results' shapes."""
    sizes = _check(x, weight, bias, cu_seqlens=None, **arguments)
    if state_indices is None:
        sizes.floats("state", state, "B W-1 C")
    else:
        sizes.pool("state", state, "W-1 C", state_indices)
    dtype = x.dtype if state_indices is None else state.dtype
    return Spec(x.shape, x.dtype), Spec(state.shape, dtype)


def _check(
    x: Any, weight: Any, bias: Any, *, cu_seqlens: Any, activation: Any, implementation: Any
) -> Sizes:
    sizes = Sizes()
    sizes.floats("x", x, "B T C")
    sizes.floats("weight", weight, "C W")
    if not 2 <= sizes["W"] <= 8:
        raise ValueError(f"weight must have from 2 to 8 taps, got W={sizes['W']}")
    sizes["W-1"] = sizes["W"] - 1
    if bias is not None:
        sizes.floats("bias", bias, "C")
    sizes.packing(cu_seqlens)
    check_choice("activation", activation, ("silu", None))
    check_implementation(implementation)
    return sizes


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
    """A single part is all of x's channels, of which a device may hold only some."""
    return parts if len(parts) > 1 else x.shape[2:]


def _passes(*functions: Callable[..., Any]) -> Passes:
    """A forward and perhaps a backward pass, which get the parts that their device holds."""

    def run(function: Callable[..., Any], x: Any, *rest: Any, parts: Any, **options: Any) -> Any:
        return function(x, *rest, parts=_local_parts(parts, x), **options)

    bound: list[Any] = [partial(run, function) for function in functions]
    return Passes(*bound)


def _conv_op(name: str, parts: int) -> Op:
    return Op(
        name,
        inputs=("b t c", "c w", "c", "b n past c", "b offsets"),
        outputs=(*["b t c"] * parts, "b n past c"),
        differentiable=4,
        separable="c",
        specs=_specs,
        screen=partial(screen_offsets, 4),
        implementations={"xla": _passes(xla.forward), "triton": _passes(forward, backward)},
    )


conv = _conv_op("causal_conv1d", 1)
conv_update = _conv_op("causal_conv1d_update", 1)
split_conv = _conv_op("causal_conv1d_split", 3)
conv_in_pool = Op(
    "causal_conv1d_update_in_pool",
    inputs=("b t c", "c w", "c", "p past c", "b offsets", "b n"),
    outputs=("b t c", "p past c"),
    differentiable=0,
    separable="c",
    specs=lambda x, weight, bias, pool, *_, **__: [Spec(y.shape, y.dtype) for y in (x, pool)],
    implementations={"xla": _passes(xla.forward_in_pool), "triton": _passes(forward)},
)
