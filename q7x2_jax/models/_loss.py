"""The cross-entropy of the head's logits, a block of tokens at a time.

The gradients are made in the forward pass, while a block's logits are at hand. So no logits are
kept, and none are computed twice.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from q7x2_jax._blocks.common import in_blocks
from q7x2_jax._ops.common.reference import nan_factor
from q7x2_jax.models._tokens import IGNORED

_MOST_LOGITS = 2**28  # In a block, for each device.
_MOST_TOKENS = 2048  # Likewise.


def mean_cross_entropy(
    hidden: Float[Array, "B T D"], head: Float[Array, "V D"], targets: Int[Array, "B T"]
) -> Float[Array, ""]:
    """The mean over the targets that are not `IGNORED`, or 0 if there is none."""
    (batch, length), devices = targets.shape, jax.sharding.get_abstract_mesh().size or 1
    room = min(_MOST_LOGITS // len(head), _MOST_TOKENS) * devices
    size = min(length, 1 << max(room // batch, 1).bit_length() - 1)
    total = _total(head.dtype, in_blocks(hidden, size), head, in_blocks(targets, size, IGNORED))
    return total / jnp.maximum(jnp.sum(targets != IGNORED), 1).astype(jnp.float32)


def _block_total(logits: Array, targets: Array) -> Array:
    logits, vocabulary = logits.astype(jnp.float32), logits.shape[2]
    chosen = jnp.sum(jnp.where(jnp.arange(vocabulary) == targets[..., None], logits, 0), axis=2)
    losses = jax.nn.logsumexp(logits, axis=2) - chosen
    losses *= nan_factor((targets != IGNORED) & ((targets < 0) | (targets >= vocabulary)), losses)
    return jnp.sum(jnp.where(targets == IGNORED, 0, losses))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _total(head_dtype: Any, hidden: Array, head: Array, targets: Array) -> Array:
    head = head.astype(hidden.dtype)
    return lax.map(lambda x: _block_total(x[0] @ head.T, x[1]), (hidden, targets)).sum()


def _forward(head_dtype: Any, hidden: Array, head: Array, targets: Array) -> tuple[Array, Any]:
    head = head.astype(hidden.dtype)

    def visit(d_head: Array, block: tuple[Array, Array]) -> tuple[Array, Any]:
        x, targets = block
        total, d_logits = jax.value_and_grad(_block_total)(x @ head.T, targets)
        d_head += jnp.einsum("btv,btd->vd", d_logits, x, preferred_element_type=jnp.float32)
        return d_head, (total, d_logits @ head)

    d_head, (totals, d_hidden) = lax.scan(
        visit, jnp.zeros_like(head, jnp.float32), (hidden, targets)
    )
    return totals.sum(), (d_hidden, d_head)


def _backward(head_dtype: Any, gradients: Any, scale: Array) -> tuple[Array, Array, None]:
    d_hidden, d_head = gradients
    return (d_hidden * scale).astype(d_hidden.dtype), (d_head * scale).astype(head_dtype), None


_total.defvjp(_forward, _backward)
