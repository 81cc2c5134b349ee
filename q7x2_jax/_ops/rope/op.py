"""The QKV split with its RMS norm and RoPE, and the table of angles that it reads."""

import math
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import rope as triton
from q7x2_jax._core.checks import (
    Sizes,
    Spec,
    as_int32,
    check_count,
    check_epsilon,
    check_number,
    host_values,
)
from q7x2_jax._core.cost.work import Use, Work, size
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes, width_obstacle
from q7x2_jax._core.primitive import Op
from q7x2_jax._core.rope_table import cache_table
from q7x2_jax._ops.rope import xla


def _find_head_size(sizes: Sizes, call: Any) -> None:
    check_count("num_q_heads", call.num_q_heads)
    check_count("num_kv_heads", call.num_kv_heads)
    width, heads = call.qkv.shape[-1], call.num_q_heads + 2 * call.num_kv_heads
    if width == 0 or width % heads != 0:
        raise ValueError(
            f"qkv's width must be a positive multiple of num_q_heads + 2·num_kv_heads = {heads}, "
            f"got {width}"
        )
    sizes["D"] = width // heads


def _results(sizes: Sizes, call: Any) -> tuple[Spec, ...]:
    if sizes["P"] == 0:
        raise ValueError("cos_sin_cache must have at least one row, got none")
    if sizes["R"] % 2 != 0 or sizes["R"] > sizes["D"]:
        raise ValueError(
            "cos_sin_cache's width, the rotary size, must be even and at most the head size, "
            f"D={sizes['D']}, got {sizes['R']}"
        )
    _check_positions(call.positions, tuple(call.qkv.shape[:-1]), sizes["P"])
    for x in "qk":
        if getattr(call, f"{x}_bias") is not None and getattr(call, f"{x}_weight") is None:
            raise ValueError(f"{x}_bias needs {x}_weight: without a weight there is no norm")
    check_epsilon(call.eps)
    check_number("weight_offset", call.weight_offset)
    return _specs(call.qkv, num_q_heads=call.num_q_heads, num_kv_heads=call.num_kv_heads)


def _cost(use: Use) -> Work:
    table, used = use.arrays["cos_sin_cache"], size(use.arrays["positions"])
    unread = max(table.shape[0] - used, 0) * table.shape[1] * table.dtype.itemsize
    return use.work("split_qkv_rmsnorm_rope", 7 * size(use.arrays["qkv"]), unread)


@declare(
    _results,
    {Role.NORMALIZED: "qkv", Role.TABLE: "cos_sin_cache", Role.POSITIONS: "positions"},
    after={"qkv": _find_head_size},
    cost=_cost,
    token_axes=-1,
)
def split_qkv_rmsnorm_rope(
    qkv: Float[Array, "*tokens (Hq+2*Hkv)*D"],
    cos_sin_cache: Float[Array, "P R"],
    positions: Int[Array, "*#tokens"],
    *,
    num_q_heads: int,
    num_kv_heads: int,
    q_weight: Float[Array, " D"] | None = None,
    k_weight: Float[Array, " D"] | None = None,
    q_bias: Float[Array, " D"] | None = None,
    k_bias: Float[Array, " D"] | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
    implementation: Implementation | None = None,
) -> tuple[
    Float[Array, "*tokens Hq*D"], Float[Array, "*tokens Hkv*D"], Float[Array, "*tokens Hkv*D"]
]:
    """Splits a projection into q, k and v, and normalises and rotates each head of q and k.

    Args:
        qkv: The heads of q, of k and of v, in that order.
        cos_sin_cache: For each position, `cos[R/2] | sin[R/2]`. R is even and at most D, and a
            head's channels from R on are not rotated. It gets no gradient.
        positions: Each token's row of the cache, broadcast to qkv's leading axes. One outside the
            cache raises, or gives NaN in that token's q and k if it is traced or on a GPU.
        num_q_heads: Hq.
        num_kv_heads: Hkv.
        q_weight: The RMS norm's weight. Without it, q is not normalised.
        k_weight: The same for k.
        q_bias: Added after the norm. It needs `q_weight`.
        k_bias: The same for k.
        eps: Added to the mean square.
        weight_offset: Added to both weights; 1 for Qwen3.5.
        interleaved: Whether channel 2i pairs with 2i + 1, and not channel i with i + R/2.
        implementation: `"triton"`, `"xla"`, or None for the fastest that fits.

    Returns:
        q, k and v in qkv's dtype, each with its heads side by side on the last axis.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> qkv, cache = jnp.ones((5, (4 + 2 * 2) * 16)), q7x2_jax.rope_cache(128, 16)
        >>> q, k, v = q7x2_jax.split_qkv_rmsnorm_rope(
        ...     qkv, cache, jnp.arange(5), num_q_heads=4, num_kv_heads=2
        ... )
        >>> q.shape, k.shape, v.shape
        ((5, 64), (5, 32), (5, 32))
    """
    # The first axis is the batch only if there is another for its tokens.
    batch, tokens = (qkv.shape[0], qkv.shape[1:-1]) if qkv.ndim > 2 else (1, qkv.shape[:-1])
    shape = batch, math.prod(tokens)
    results = rope(
        qkv.reshape(*shape, qkv.shape[-1]),
        *(q_weight, k_weight, q_bias, k_bias),
        cos_sin_cache,
        jnp.broadcast_to(as_int32(positions), qkv.shape[:-1]).reshape(shape),
        implementation=implementation,
        num_q_heads=int(num_q_heads),
        num_kv_heads=int(num_kv_heads),
        eps=float(eps),
        weight_offset=float(weight_offset),
        interleaved=bool(interleaved),
    )
    q, k, v = (x.reshape(*qkv.shape[:-1], x.shape[2]) for x in results)
    return q, k, v


def rope_cache(
    max_positions: int, rotary_dim: int, *, base: float = 10000.0, dtype: DTypeLike = jnp.float32
) -> Float[Array, "max_positions rotary_dim"]:
    """`cos(p·f) | sin(p·f)` for each position p, with `f[i] = base^(−2i / rotary_dim)`.

    In torch it also takes `device`, and is a plain function, not a registered op.

    Args:
        max_positions: The table's rows.
        rotary_dim: How many of a head's channels are rotated; even.
        base: transformers' `rope_theta`.
        dtype: The table's. The angles are float32 in any case, as in transformers.

    Example:
        >>> import q7x2_jax
        >>> q7x2_jax.rope_cache(8, 4)[0].tolist()
        [1.0, 1.0, 0.0, 0.0]
    """
    Sizes().floats("dtype", Spec((), jnp.dtype(dtype)), "")
    return cache_table(jnp, max_positions, rotary_dim, base).astype(dtype)


def _check_positions(positions: Any, tokens: tuple[Any, ...], rows: Any) -> None:
    Sizes().integers("positions", positions, "*tokens")
    pairs = zip(positions.shape[::-1], tokens[::-1], strict=False)
    if len(positions.shape) > len(tokens) or any(own != size and own != 1 for own, size in pairs):
        raise ValueError(
            f"positions must broadcast to qkv's leading axes, {list(tokens)}, got "
            f"{list(positions.shape)}"
        )
    values = host_values(positions)
    if values is not None and values.size and (values.min() < 0 or values.max() >= rows):
        raise ValueError(
            f"positions must lie within cos_sin_cache, from 0 to {rows - 1}, got "
            f"{values.min() if values.min() < 0 else values.max()}"
        )


def _specs(qkv: Any, *_: Any, num_q_heads: int, num_kv_heads: int, **__: Any) -> tuple[Spec, ...]:
    size = qkv.shape[-1] // (num_q_heads + 2 * num_kv_heads)
    return tuple(
        Spec((*qkv.shape[:-1], heads * size), qkv.dtype)
        for heads in (num_q_heads, num_kv_heads, num_kv_heads)
    )


def _obstacle(qkv: Any, *_: Any, num_q_heads: int, num_kv_heads: int, **__: Any) -> str | None:
    size = qkv.shape[-1] // (num_q_heads + 2 * num_kv_heads)
    return width_obstacle("heads", size, triton.LARGEST_HEAD)


rope = Op(
    split_qkv_rmsnorm_rope,
    "qkv q_weight k_weight q_bias k_bias cos_sin_cache positions",
    axes={"qkv": "b t qkv", "positions": "b t"},
    outputs=("b t q", "b t kv", "b t kv"),
    separable="t",
    specs=_specs,
    implementations={
        "xla": Passes(xla.forward),
        "triton": Passes(triton.forward, triton.backward, _obstacle),
    },
)
