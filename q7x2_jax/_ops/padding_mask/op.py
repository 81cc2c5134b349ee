"""The padding mask."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from pallas_kernels import padding_mask as triton
from q7x2_jax._core.checks import Sizes, Spec, as_arrays, dtype_of, host_values
from q7x2_jax._core.dispatch import Implementation, Passes, check_implementation
from q7x2_jax._core.primitive import Op
from q7x2_jax._core.refusals import refused_by_mask
from q7x2_jax._ops.padding_mask import xla


def apply_padding_mask(
    hidden_states: Float[Array, "B T D"],
    attention_mask: Shaped[Array, "B *ones S"],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "B T D"]:
    """Sets the masked tokens to exactly 0, whatever they held.

    Args:
        hidden_states: The tokens.
        attention_mask: `[B, S]` or `[B, 1, 1, S]`, bool or 0/1, with 1 for a real token. S is at
            least T, and the last T columns count. Other values raise; if they are traced or on
            a GPU, their rows are NaN instead.
        implementation: `"triton"`, `"xla"`, or None for the fastest that fits.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> x = jnp.array([[[jnp.nan], [2.0], [3.0]]])
        >>> q7x2_jax.apply_padding_mask(x, jnp.array([[0, 1, 1]])).tolist()
        [[[0.0], [2.0], [3.0]]]
    """
    hidden_states, attention_mask = as_arrays(hidden_states, attention_mask)
    describe(hidden_states, attention_mask, implementation=implementation)
    mask = attention_mask.reshape(attention_mask.shape[0], attention_mask.shape[-1])
    return padding_mask(hidden_states, mask, implementation=implementation)[0]


def describe(hidden_states: Any, attention_mask: Any, *, implementation: Any) -> Spec:
    """Checks the arguments of `apply_padding_mask`, and gives its result's shape."""
    sizes = Sizes()
    sizes.floats("hidden_states", hidden_states, "B T D")
    check_mask(attention_mask, sizes["B"], sizes["T"])
    check_implementation(implementation)
    return Spec(hidden_states.shape, hidden_states.dtype)


def check_mask_shape(shape: tuple[Any, ...], batch: Any, length: Any) -> None:
    if len(shape) < 2 or shape[1:-1] not in ((), (1, 1)) or shape[0] != batch or shape[-1] < length:
        raise ValueError(
            f"attention_mask must have shape [B={batch}, S] or [B={batch}, 1, 1, S] with "
            f"S ≥ T={length}, got {list(shape)}"
        )


def check_mask(mask: Any, batch: Any, length: Any) -> None:
    if jnp.issubdtype(dtype_of("attention_mask", mask), jnp.complexfloating):
        raise TypeError(f"attention_mask must be bool or hold 0 and 1, got {mask.dtype}")
    check_mask_shape(tuple(mask.shape), batch, length)
    values = host_values(mask)
    if values is not None and (other := values[(values != 0) & (values != 1)]).size:
        raise ValueError(f"attention_mask must hold only 0 and 1, got {other[0]}")


padding_mask = Op(
    "apply_padding_mask",
    inputs=("b t d", "b t"),
    outputs=("b t d",),
    differentiable=1,
    separable="t d",
    specs=lambda x, mask: [Spec(x.shape, x.dtype)],
    screen=lambda x, mask: ((x, mask), None if mask.dtype == bool else refused_by_mask(mask)),
    implementations={
        "xla": Passes(xla.padding_mask),
        "triton": Passes(triton.forward, triton.backward),
    },
)
