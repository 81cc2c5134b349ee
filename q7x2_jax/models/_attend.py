"""Chooses the kernel for causal softmax attention, and fills its cache.

cuDNN's is the faster on whole rows of 16-bit heads. It takes any other mask only as an array with a
number for each query and key, so packed rows and caches go to q7x2's own.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from q7x2_jax._blocks.common import padded
from q7x2_jax._core.dispatch import Implementation, cuda_devices, target_card
from q7x2_jax._ops.attention.op import causal_attention
from q7x2_jax.models._tokens import Tokens

Cache = TypeVar("Cache")

_FEW_TOKENS = 256  # On so few, cuDNN's kernel saves less time than it takes to build.
_EVEN = 2  # JAX does not differentiate cuDNN's kernel at an odd length.


def attend(
    q: Float[Array, "B T Hq size"],
    k: Float[Array, "B S Hkv size"],
    v: Float[Array, "B S Hkv size"],
    *,
    last: Int[Array, "B T"] | None = None,
    ends: Int[Array, "B S"] | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "B T Hq size"]:
    """`last` and `ends` are `causal_attention`'s."""

    def own(q: Array, k: Array, v: Array) -> Array:
        groups = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
        out = causal_attention(groups, k, v, last, ends, implementation=implementation)
        return out.reshape(*q.shape[:3], v.shape[3])

    is_plain = last is None and ends is None
    if is_plain and q.dtype == jnp.float32:  # The kernel would take three matmuls for each.
        implementation = implementation or "xla"
    if is_plain and implementation != "xla" and k.shape == v.shape and _cudnn_serves(q):
        return lax.platform_dependent(q, k, v, cuda=_cudnn, default=own)
    return own(q, k, v)


def with_tokens(cache: Cache, new: Cache, tokens: Tokens) -> Cache:
    """The cache, with the real tokens' arrays at their positions."""

    def write(old: Array, new: Array) -> Array:
        if tokens.is_first:  # They are at their positions already, and a scatter is slow.
            real = jnp.expand_dims(tokens.real, range(2, new.ndim))
            return old.at[:, : new.shape[1]].set(jnp.where(real, new, 0))
        places = jnp.where(tokens.real, tokens.positions, old.shape[1])
        return old.at[jnp.arange(len(old))[:, None], places].set(new, mode="drop")

    return jax.tree.map(write, cache, new)


def _cudnn_serves(q: Array) -> bool:
    _, length, _, size = q.shape
    if not cuda_devices() or q.dtype == jnp.float32 or size % 8 or length <= _FEW_TOKENS:
        return False
    capability = target_card().capability
    return capability >= 80 and size <= (256 if capability == 90 else 128)


def _cudnn(q: Array, k: Array, v: Array) -> Array:
    even = (padded(x, _EVEN) for x in (q, k, v))
    out = jax.nn.dot_product_attention(*even, is_causal=True, implementation="cudnn")
    return out[:, : q.shape[1]]
