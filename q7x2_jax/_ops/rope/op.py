"""The QKV split with its RMS norm and RoPE, and the table of angles that it reads."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import rope as triton
from q7x2_jax._core.checks import (
    Sizes,
    Spec,
    as_arrays,
    as_int32,
    check_count,
    check_epsilon,
    check_flag,
    check_number,
    dtype_of,
    host_values,
)
from q7x2_jax._core.dispatch import Implementation, Passes, check_implementation
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.rope import xla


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
        cos_sin_cache: For each position, `cos[R/2] | sin[R/2]`. A head's channels from R on are not
            rotated. It gets no gradient.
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
    qkv, cos_sin_cache = as_arrays(qkv, cos_sin_cache)
    q_weight, k_weight, q_bias, k_bias = as_arrays(q_weight, k_weight, q_bias, k_bias)
    parameters = {"q_weight": q_weight, "k_weight": k_weight, "q_bias": q_bias, "k_bias": k_bias}
    specs = describe(
        qkv,
        cos_sin_cache,
        positions,
        num_q_heads=num_q_heads,
        num_kv_heads=num_kv_heads,
        eps=eps,
        weight_offset=weight_offset,
        interleaved=interleaved,
        implementation=implementation,
        **parameters,
    )
    # The first axis is the batch only if there is another for its tokens.
    batch, tokens = (qkv.shape[0], qkv.shape[1:-1]) if qkv.ndim > 2 else (1, qkv.shape[:-1])
    shape = batch, math.prod(tokens)
    results = rope(
        qkv.reshape(*shape, qkv.shape[-1]),
        *parameters.values(),
        cos_sin_cache,
        jnp.broadcast_to(as_int32(positions), qkv.shape[:-1]).reshape(shape),
        implementation=implementation,
        num_q_heads=int(num_q_heads),
        num_kv_heads=int(num_kv_heads),
        eps=float(eps),
        weight_offset=float(weight_offset),
        interleaved=bool(interleaved),
    )
    q, k, v = (x.reshape(spec.shape) for x, spec in zip(results, specs, strict=True))
    return q, k, v


def rope_cache(
    max_positions: int, rotary_dim: int, *, base: float = 10000.0, dtype: DTypeLike = jnp.float32
) -> Float[Array, "max_positions rotary_dim"]:
    """`cos(p·f) | sin(p·f)` for each position p, with `f[i] = base^(−2i / rotary_dim)`.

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


def cache_table(xp: Any, max_positions: Any, rotary_dim: Any, base: Any) -> Any:
    """`rope_cache` in float32, as an array of NumPy's or of JAX's."""
    check_count("max_positions", max_positions)
    check_count("rotary_dim", rotary_dim, least=0)
    if rotary_dim % 2:
        raise ValueError(f"rotary_dim must be even, got {rotary_dim}")
    check_number("base", base)
    if base <= 0:
        raise ValueError(f"base must be above 0, got {base}")
    # A frequency's last bit shows at far positions, so no device's own `pow` decides it.
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim)
    frequencies = 1 / (float(base) ** exponents.astype(np.float64)).astype(np.float32)
    angles = xp.outer(xp.arange(max_positions).astype(np.float32), frequencies)
    return xp.concatenate([xp.cos(angles), xp.sin(angles)], axis=1)


def describe(
    qkv: Any,
    cos_sin_cache: Any,
    positions: Any,
    *,
    num_q_heads: Any,
    num_kv_heads: Any,
    eps: Any,
    weight_offset: Any,
    interleaved: Any,
    implementation: Any,
    **parameters: Any,
) -> tuple[Spec, ...]:
    """Checks the arguments of `split_qkv_rmsnorm_rope`, and gives its results' shapes."""
    sizes = Sizes()
    dtype_of("qkv", qkv)
    sizes.floats("qkv", qkv, " ".join([*(f"n{i}" for i in range(len(qkv.shape) - 1)), "width"]))
    check_count("num_q_heads", num_q_heads)
    check_count("num_kv_heads", num_kv_heads)
    heads = num_q_heads + 2 * num_kv_heads
    if sizes["width"] == 0 or sizes["width"] % heads != 0:
        raise ValueError(
            f"qkv's width must be a positive multiple of num_q_heads + 2·num_kv_heads = {heads}, "
            f"got {sizes['width']}"
        )
    sizes["D"] = sizes["width"] // heads
    _check_cache(sizes, cos_sin_cache)
    _check_positions(positions, tuple(qkv.shape[:-1]), sizes["P"])
    for name, parameter in parameters.items():
        if parameter is not None:
            sizes.floats(name, parameter, "D")
            if parameters[weight := name.replace("bias", "weight")] is None:
                raise ValueError(f"{name} needs {weight}: without a weight there is no norm")
    check_epsilon(eps)
    check_number("weight_offset", weight_offset)
    check_flag("interleaved", interleaved)
    check_implementation(implementation)
    return _specs(qkv, num_q_heads=num_q_heads, num_kv_heads=num_kv_heads)


def _check_cache(sizes: Sizes, cache: Any) -> None:
    sizes.floats("cos_sin_cache", cache, "P R")
    if sizes["P"] == 0:
        raise ValueError("cos_sin_cache must have at least one row, got none")
    if sizes["R"] % 2 != 0 or sizes["R"] > sizes["D"]:
        raise ValueError(
            "cos_sin_cache's width, the rotary size, must be even and at most the head size, "
            f"D={sizes['D']}, got {sizes['R']}"
        )


def _check_positions(positions: Any, tokens: tuple[Any, ...], rows: Any) -> None:
    if not jnp.issubdtype(dtype_of("positions", positions), jnp.integer):
        raise TypeError(f"positions must have an integer dtype, got {positions.dtype}")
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
    if size > triton.LARGEST_HEAD:
        return f"the kernels take heads of up to {triton.LARGEST_HEAD} channels, got {size}"
    return None


rope = Op(
    "split_qkv_rmsnorm_rope",
    inputs=("b t qkv", "d", "d", "d", "d", "p r", "b t"),
    outputs=("b t q", "b t kv", "b t kv"),
    differentiable=5,
    separable="t",
    specs=_specs,
    implementations={
        "xla": Passes(xla.forward),
        "triton": Passes(triton.forward, triton.backward, _obstacle),
    },
)
