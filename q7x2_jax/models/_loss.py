"""The log-probabilities of the head's logits, and their cross-entropy, a block of tokens at a time.

No logits are kept for the backward pass. The cross-entropy knows each token's weight beforehand, so
it makes its gradients in the forward pass, while a block's logits are at hand. For the
log-probabilities, the backward pass computes the logits again.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from q7x2_jax._blocks.common import in_blocks
from q7x2_jax._ops.common.reference import nan_factor
from q7x2_jax.models._tokens import IGNORED

_MOST_LOGITS = 2**29  # In a block, for each device.
_MOST_TOKENS = 2048  # Likewise.


class _Inputs(NamedTuple):
    hidden: Float[Array, "B T D"]
    head: Float[Array, "V D"]
    targets: Any  # [B, T], or None among cotangents.
    temperature: Float[Array, ""] | None = None


class _Gradients(NamedTuple):
    """Of a weighted sum of log-probabilities, divided by `scale`. The head's is in float32."""

    hidden: Float[Array, "B T D"]
    head: Float[Array, "V D"]
    scale: Float[Array, ""]

    def times(self, factor: Array | float, head_dtype: DTypeLike) -> _Inputs:
        factor *= self.scale
        hidden = (self.hidden * factor).astype(self.hidden.dtype)
        return _Inputs(hidden, (self.head * factor).astype(head_dtype), None)


def target_log_probs(
    hidden: Float[Array, "B T D"],
    head: Float[Array, "V D"],
    targets: Int[Array, "B T"],
    temperature: Float[Array, ""],
) -> Float[Array, "B T"]:
    """Each target's, in float32, or 0 for one that is `IGNORED`."""
    return _log_probs(_Inputs(hidden, head, targets, temperature))


def mean_cross_entropy(
    hidden: Float[Array, "B T D"],
    head: Float[Array, "V D"],
    targets: Int[Array, "B T"],
    weights: Float[Array, "B T"] | float = 1.0,
) -> Float[Array, ""]:
    """The weighted mean over the targets that are not `IGNORED`, or 0 if they weigh nothing."""
    weights = jnp.where(targets == IGNORED, 0, weights).astype(jnp.float32)
    weights *= nan_factor(weights < 0, weights)
    loss, total = -_weighted_sum(head.dtype, _Inputs(hidden, head, targets), weights), weights.sum()
    return loss / jnp.where(total == 0, 1, total)


@jax.custom_vjp
def _log_probs(inputs: _Inputs) -> Float[Array, "B T"]:
    head = inputs.head.astype(inputs.hidden.dtype)

    def visit(block: tuple[Array, Array]) -> Array:
        x, targets = block
        return _from_logits(x @ head.T, targets, inputs.temperature)[0]

    blocks = _split(inputs, inputs.hidden), _split(inputs, inputs.targets, IGNORED)
    return _joined(inputs, lax.map(visit, blocks))


def _log_probs_backward(inputs: _Inputs, cotangent: Array) -> tuple[_Inputs]:
    _, gradients = _weighted_gradients(inputs, jnp.where(inputs.targets == IGNORED, 0, cotangent))
    return (gradients.times(1.0, inputs.head.dtype),)


_log_probs.defvjp(lambda inputs: (_log_probs(inputs), inputs), _log_probs_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _weighted_sum(head_dtype: DTypeLike, inputs: _Inputs, weights: Array) -> Float[Array, ""]:
    return jnp.sum(weights * _log_probs(inputs))


def _weighted_sum_forward(_: DTypeLike, inputs: _Inputs, weights: Array) -> tuple[Array, Any]:
    log_probs, gradients = _weighted_gradients(inputs, weights)
    return jnp.sum(weights * log_probs), (log_probs, gradients)


def _weighted_sum_backward(
    head_dtype: DTypeLike, kept: tuple[Array, _Gradients], cotangent: Array
) -> tuple[_Inputs, Array]:
    log_probs, gradients = kept
    return gradients.times(cotangent, head_dtype), cotangent * log_probs


_weighted_sum.defvjp(_weighted_sum_forward, _weighted_sum_backward)


def _weighted_gradients(inputs: _Inputs, weights: Float[Array, "B T"]) -> tuple[Array, _Gradients]:
    """The log-probabilities, and the gradients of their weighted sum."""
    head = inputs.head.astype(inputs.hidden.dtype)
    # The logits' gradient has 16 bits, so it is made for weights of at most 1, and scaled later.
    peak = jnp.abs(weights).max()
    peak = jnp.where(peak == 0, 1, peak)

    def visit(d_head: Array, block: tuple[Array, Array, Array]) -> tuple[Array, Any]:
        x, targets, weights = block
        logits = x @ head.T
        log_probs, normalizers = _from_logits(logits, targets, inputs.temperature)
        # XLA would keep the exponentials of that pass in float32. It is faster to find them again.
        logits, normalizers = lax.optimization_barrier((logits, normalizers))
        shares = jnp.exp(_tempered(logits, inputs.temperature) - normalizers[..., None])
        slopes = _tempered(weights, inputs.temperature)[..., None]
        d_logits = ((_is_target(logits, targets) - shares) * slopes).astype(logits.dtype)
        d_logits = jnp.where(targets[..., None] == IGNORED, 0, d_logits)
        d_head += jnp.einsum("btv,btd->vd", d_logits, x, preferred_element_type=jnp.float32)
        return d_head, (log_probs, d_logits @ head)

    split = partial(_split, inputs)
    blocks = split(inputs.hidden), split(inputs.targets, IGNORED), split(weights / peak)
    d_head, (log_probs, d_hidden) = lax.scan(visit, jnp.zeros_like(head, jnp.float32), blocks)
    return _joined(inputs, log_probs), _Gradients(_joined(inputs, d_hidden), d_head, peak)


def _from_logits(logits: Array, targets: Array, temperature: Array | None) -> tuple[Array, Array]:
    """The targets' log-probabilities, and the logsumexp. A target past the vocabulary gives NaN."""
    logits, vocabulary = _tempered(logits, temperature), logits.shape[2]
    chosen = jnp.sum(jnp.where(_is_target(logits, targets), logits, 0), axis=2)
    normalizers = jax.nn.logsumexp(logits, axis=2)
    normalizers *= nan_factor((targets < 0) | (targets >= vocabulary), normalizers)
    return jnp.where(targets == IGNORED, 0, chosen - normalizers), normalizers


def _tempered(x: Array, temperature: Array | None) -> Array:
    return x.astype(jnp.float32) / (1 if temperature is None else temperature)


def _is_target(logits: Array, targets: Array) -> Array:
    return jnp.arange(logits.shape[2]) == targets[..., None]


def _split(inputs: _Inputs, x: Array, fill: int = 0) -> Array:
    (batch, length), devices = inputs.targets.shape, jax.sharding.get_abstract_mesh().size or 1
    room = min(_MOST_LOGITS // len(inputs.head), _MOST_TOKENS) * devices
    return in_blocks(x, min(length, 1 << max(room // batch, 1).bit_length() - 1), fill)


def _joined(inputs: _Inputs, blocks: Array) -> Array:
    batch, length = inputs.targets.shape
    return blocks.swapaxes(0, 1).reshape(batch, -1, *blocks.shape[3:])[:, :length]
