"""Attention by one learned query, over sequences that lie end to end."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2_jax._ops.common.reference import nan_factor, wide_dtype


def parametric_attention(
    x: Array,
    query: Array,
    lengths: Array,
    *,
    keys: Array | None = None,
    logit_clip: float | None = None,
) -> Array:
    """Each row of x times the softmax of `keys·query` within its sequence."""
    rows, _, factor = _weighted(x, query, lengths, keys, logit_clip)
    return (rows * factor).astype(x.dtype)


def parametric_attention_pool(
    x: Array,
    query: Array,
    lengths: Array,
    *,
    keys: Array | None = None,
    logit_clip: float | None = None,
) -> Array:
    """The sum of each sequence's rows of `parametric_attention`."""
    rows, numbers, factor = _weighted(x, query, lengths, keys, logit_clip)
    return (jax.ops.segment_sum(rows, numbers, len(lengths) + 1)[:-1] * factor).astype(x.dtype)


def _weighted(
    x: Array, query: Array, lengths: Array, keys: Array | None, logit_clip: float | None
) -> tuple[Array, Array, Array]:
    """The weighted rows, each one's sequence, and a factor that is NaN for bad lengths.

    Padding is one more sequence, of zeros.
    """
    wide, count = wide_dtype(x), len(lengths)
    is_bad = jnp.any((lengths < 0) | (lengths > len(x)) | (jnp.cumsum(lengths) > len(x)))
    factor = nan_factor(is_bad, x)
    x, keys = x * factor, None if keys is None else keys * factor
    numbers = jnp.sum(jnp.cumsum(lengths) <= jnp.arange(len(x))[:, None], axis=1)
    real = (numbers < count)[:, None]
    x, keys = (jnp.where(real, a, 0).astype(wide) for a in (x, x if keys is None else keys))
    logits = jnp.sum(keys * query, axis=1)
    if logit_clip is not None:  # The value is clipped, and the gradient is not.
        fixed = lax.stop_gradient(logits)
        logits = fixed.clip(-logit_clip, logit_clip) + jnp.where(
            jnp.isinf(fixed), 0, logits - fixed
        )
    peaks = jax.ops.segment_max(lax.stop_gradient(logits), numbers, count + 1)
    weights = jnp.exp(logits - peaks[numbers])
    weights /= jax.ops.segment_sum(weights, numbers, count + 1)[numbers]
    return jnp.where(real, weights[:, None] * x, 0), numbers, factor
