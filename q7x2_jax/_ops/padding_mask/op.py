"""The padding mask."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from pallas_kernels import padding_mask as triton
from q7x2_jax._core.checks import Spec
from q7x2_jax._core.cost.work import Use, Work, nbytes, size
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.padding_mask import xla


def _cost(use: Use) -> Work:
    x = use.arrays["hidden_states"]
    return use.work("apply_padding_mask", size(x), nbytes(x) * use.backward)


@declare(
    lambda _, call: Spec(call.hidden_states.shape, call.hidden_states.dtype),
    {Role.TOKENS: "hidden_states", Role.MASK: "attention_mask"},
    cost=_cost,
)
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
            least T, and the last T columns count. Other values raise, and so does a float mask
            of only zeros; if they are traced or on a GPU, their rows are NaN instead.
        implementation: `"triton"`, `"xla"`, or None for the fastest that fits.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> x = jnp.array([[[jnp.nan], [2.0], [3.0]]])
        >>> q7x2_jax.apply_padding_mask(x, jnp.array([[0, 1, 1]])).tolist()
        [[[0.0], [2.0], [3.0]]]
    """
    mask = attention_mask.reshape(attention_mask.shape[0], attention_mask.shape[-1])
    total = None
    if jnp.issubdtype(mask.dtype, jnp.floating):  # A device's shard may be all padding.
        total = jnp.broadcast_to(mask.sum(dtype=jnp.float32), len(mask))
    return padding_mask(hidden_states, mask, total, implementation=implementation)[0]


padding_mask = Op(
    apply_padding_mask,
    "hidden_states attention_mask total",
    axes={"total": "b"},
    separable="t d",
    specs=lambda x, mask, total: [Spec(x.shape, x.dtype)],
    implementations={
        "xla": Passes(xla.padding_mask),
        "triton": Passes(triton.forward, triton.backward),
    },
)
