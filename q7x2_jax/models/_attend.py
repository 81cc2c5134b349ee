"""Causal softmax attention that never holds a T × T array.

cuDNN's fused kernel serves 16-bit heads. It knows a causal mask, and takes any other as an array
with a number for each query and key. So packed rows and caches go a block of queries at a time, as
does everything that XLA serves.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from q7x2_jax._blocks.common import in_blocks, padded
from q7x2_jax._core.dispatch import cuda_devices, target_card
from q7x2_jax._core.layer import FEW_TOKENS

_MOST_QUERIES = {"cudnn": 1024, "xla": 512}  # In a block.
_MOST_SCORES = 2**28  # In a block's mask for cuDNN, or in its scores for XLA.
_FEW_SCORES = 64 * 64  # In a head. cuDNN's kernel saves less there than it takes to build.
_EVEN = 2  # JAX does not differentiate cuDNN's kernel at an odd length.
_KEY_ALIGNMENT = 64  # Of the rows of cuDNN's mask.


def attend(
    q: Float[Array, "B T Hq size"],
    k: Float[Array, "B S Hkv size"],
    v: Float[Array, "B S Hkv size"],
    first: Int[Array, "B T"] | None = None,
    last: Int[Array, "B T"] | None = None,
    *,
    may_use_cudnn: bool = True,
) -> Float[Array, "B T Hq size"]:
    """Each query attends to the keys from `first` to `last`: by default, from 0 to its own."""
    if not (may_use_cudnn and _cudnn_serves(q, k)):
        return _attend("xla", q, k, v, first, last)
    return lax.platform_dependent(
        q, k, v, first, last, cuda=partial(_attend, "cudnn"), default=partial(_attend, "xla")
    )


def _cudnn_serves(q: Array, k: Array) -> bool:
    _, length, _, size = q.shape
    is_small = length <= FEW_TOKENS or length * k.shape[1] <= _FEW_SCORES
    if not cuda_devices() or q.dtype == jnp.float32 or size % 8 or is_small:
        return False
    capability = target_card().capability
    return capability >= 80 and size <= (256 if capability == 90 else 128)


def _attend(implementation: Any, q: Array, k: Array, v: Array, first: Any, last: Any) -> Array:
    run = partial(jax.nn.dot_product_attention, implementation=implementation)
    (batch, length, heads, _), is_fused, dtype = q.shape, implementation == "cudnn", q.dtype
    if is_fused and first is None and last is None:
        return run(*(padded(x, _EVEN) for x in (q, k, v)), is_causal=True)[:, :length]

    first = jnp.zeros((batch, length), jnp.int32) if first is None else first
    last = jnp.broadcast_to(
        jnp.arange(length, dtype=jnp.int32) if last is None else last, first.shape
    )
    if is_fused:
        k, v = (padded(x, _KEY_ALIGNMENT) for x in (k, v))
    keys = jnp.arange(k.shape[1], dtype=jnp.int32)
    room = _MOST_SCORES // (batch * len(keys) * (1 if is_fused else heads))
    count = -(-length // min(max(room, 16), _MOST_QUERIES[implementation]))
    size = -(-length // count)
    size += -size % _EVEN if is_fused else 0

    def attend_block(k: Array, v: Array, block: tuple[Array, Array, Array]) -> Array:
        q, first, last = block
        mask = (first[..., None] <= keys) & (keys <= last[..., None])
        ends = last.max(axis=1) + 1 if is_fused else None  # cuDNN skips the keys from there on.
        k, v = k.astype(dtype), v.astype(dtype)
        return run(q, k, v, mask=mask[:, None], key_value_seq_lengths=ends)

    q, first, last = (padded(x, count * size) for x in (q, first, last))
    if count == 1:
        return attend_block(k, v, (q, first, last))[:, :length]
    blocks = tuple(in_blocks(x, size) for x in (q, first, last))
    # In float32, since their gradients are summed over the blocks.
    k, v = k.astype(jnp.float32), v.astype(jnp.float32)
    out = lax.map(partial(jax.checkpoint(attend_block, prevent_cse=False), k, v), blocks)
    return out.swapaxes(0, 1).reshape(q.shape)[:, :length]
