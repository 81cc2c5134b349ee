"""The Gated DeltaNet layer's sequence of ops, and the shapes of its weights and its cache.

q, k, v, z, b and a each have their own projection, and q, k and v their own convolution. A kernel's
operands are dense, so cutting them out of one wide array would copy them.

The weights' names and shapes are a stored format. Value heads are laid out as `[Hk, G]`, the G of
them that read each key head, so that cutting any weight along Hk leaves a device with whole groups.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from q7x2_jax import parallel
from q7x2_jax._blocks.padding import Padding, past_tokens
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import is_decode_step, unless_mosaic
from q7x2_jax._ops.conv.op import causal_conv1d
from q7x2_jax._ops.delta_rule.chunked import chunk_gated_delta_rule
from q7x2_jax._ops.delta_rule.recurrent import recurrent_gated_delta_rule
from q7x2_jax._ops.gated_norm.op import gated_rmsnorm
from q7x2_jax._ops.gating.op import gdn_gates
from q7x2_jax.parallel._peers import Peers

AXES = {
    "q_kernel": "D Hk K",
    "k_kernel": "D Hk K",
    "v_kernel": "D Hk G V",
    "z_kernel": "D Hk G V",
    "b_kernel": "D Hk G",
    "a_kernel": "D Hk G",
    "q_conv": "Hk K W",
    "k_conv": "Hk K W",
    "v_conv": "Hk G V W",
    "a_log": "Hk G",
    "dt_bias": "Hk G",
    "norm_scale": "V",
    "out_kernel": "Hk G V D",
}


class Dims(NamedTuple):
    """The sizes of the axes in `AXES`."""

    D: int
    Hk: int
    G: int
    K: int
    V: int
    W: int

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(getattr(self, axis) for axis in AXES[name].split())

    def cache_shapes(self, rows: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        conv = rows, self.W - 1, self.Hk, 2 * self.K + self.G * self.V
        return conv, (rows, self.Hk * self.G, self.K, self.V)


class GatedDeltaNetCache(NamedTuple):
    """What a `GatedDeltaNet` carries from one call to the next, with a row for each sequence.

    Attributes:
        conv: The convolutions' last W−1 inputs, oldest first. Each key head has its channels of q,
            of k, and of its G = Hv / Hk value heads, in that order. Unlike the torch layer's
            flat channels, these can be sharded over the heads.
        recurrent: The delta rule's states, in float32.
    """

    conv: Float[Array, "sequences W-1 Hk 2*K+G*V"]
    recurrent: Float[Array, "sequences Hv K V"]


def gated_delta_net(
    weights: Mapping[str, Array],
    x: Float[Array, "B T D"],
    padding: Padding,
    cache: GatedDeltaNetCache | None,
    *,
    eps: float = 1e-6,
    gate_activation: Literal["silu", "sigmoid"] = "silu",
    allow_neg_eigval: bool = False,
    implementation: Implementation | None = None,
    peers: Peers | None = None,
) -> tuple[Float[Array, "B T D"], GatedDeltaNetCache | None]:
    """The layer's output in x's dtype, and its next cache. `peers` share the rows' tokens."""
    (batch, length, width), (_, key_heads, group, value_size) = x.shape, weights["v_kernel"].shape
    key_size, offsets, others = (
        weights["k_kernel"].shape[2],
        padding.offsets,
        unless_mosaic(implementation),
    )
    has_masked_parts = peers is not None and padding.is_from_mask

    x = padding.remove(x)
    # XLA would merge products that share x, and so copy their weights and results at each call.
    apart = jax.lax.optimization_barrier
    q, k, v, z, b, a = (
        _project(*apart((x, weights[f"{name}_kernel"].astype(x.dtype).reshape(width, -1))))
        for name in "qkvzba"
    )
    convolve: Any = partial(causal_conv1d, implementation=others)
    if has_masked_parts:
        assert peers is not None
        convolve = partial(_convolve_masked_parts, peers, implementation=others)
    elif peers is not None:
        convolve = partial(parallel.causal_conv1d, axis_name=peers.axis_name, implementation=others)
    (q, k, v), conv = _convolve(convolve, weights, (q, k, v), offsets, cache and cache.conv)
    beta, g = gdn_gates(
        *(b, a, weights["a_log"].reshape(-1), weights["dt_bias"].reshape(-1)),
        beta_scale=2.0 if allow_neg_eigval else 1.0,
        implementation=others,
    )
    if has_masked_parts:
        # A device's padding lies inside the row, so it must neither decay nor write.
        is_real = (jnp.arange(length)[None] >= offsets[:, :1])[..., None]
        beta, g, offsets = jnp.where(is_real, beta, 0), jnp.where(is_real, g, 0), None
    rule: Any = chunk_gated_delta_rule
    if peers is not None:
        rule = partial(parallel.chunk_gated_delta_rule, axis_name=peers.axis_name)
    elif cache is not None and is_decode_step(length, offsets):
        rule, implementation = recurrent_gated_delta_rule, others
    o, recurrent = rule(
        q.reshape(batch, length, key_heads, key_size),
        k.reshape(batch, length, key_heads, key_size),
        v.reshape(batch, length, key_heads * group, value_size),
        g=g,
        beta=beta,
        initial_state=cache and cache.recurrent,
        output_final_state=cache is not None,
        cu_seqlens=offsets,
        normalize_qk=True,
        implementation=implementation,
    )
    o = gated_rmsnorm(
        *(o, z.reshape(o.shape), weights["norm_scale"]),
        eps=eps,
        activation=gate_activation,
        implementation=others,
    )
    y = _project(o.reshape(z.shape), weights["out_kernel"].astype(x.dtype).reshape(-1, width), x)
    return padding.restore(y), None if conv is None else GatedDeltaNetCache(conv, recurrent)


def _convolve(
    convolve: Any, weights: Mapping[str, Array], qkv: tuple[Array, ...], offsets: Any, past: Any
) -> tuple[list[Array], Array | None]:
    """The convolved q, k and v, and the cache's next `conv` in the dtype of this one."""
    (_, key_size, taps), outputs, states = weights["k_conv"].shape, [], []
    parts: Any = [None] * 3 if past is None else jnp.split(past, [key_size, 2 * key_size], axis=3)
    for name, x, part in zip("qkv", qkv, parts, strict=True):
        y, state = convolve(
            x,
            weights[f"{name}_conv"].reshape(-1, taps),
            initial_state=None if part is None else part.reshape(*part.shape[:2], x.shape[2]),
            output_final_state=part is not None,
            cu_seqlens=offsets,
        )
        outputs.append(y)
        if state is not None:
            states.append(state.reshape(part.shape).astype(part.dtype))
    return outputs, jnp.concatenate(states, axis=3) if states else None


def _convolve_masked_parts(
    peers: Peers, x: Array, weight: Array, *, initial_state: Any, cu_seqlens: Array, **options: Any
) -> tuple[Array, Array | None]:
    """`causal_conv1d` on rows that are spread over `peers`, each part with offsets of its own."""
    past = initial_state
    if past is None:
        past = jnp.zeros_like(x, shape=(len(x), weight.shape[1] - 1, x.shape[2]))
    before, last = past_tokens(peers, x, cu_seqlens, past)
    y, _ = causal_conv1d(x, weight, initial_state=before, cu_seqlens=cu_seqlens, **options)
    return y, None if initial_state is None else last


def _project(x: Array, kernel: Array, like: Array | None = None) -> Array:
    """`x @ kernel`. On explicit mesh axes it is sharded as `like`, or by x's rows and the heads."""
    rows = jax.typeof(x if like is None else like).sharding
    columns = jax.typeof(kernel).sharding
    mesh = columns.mesh if rows.mesh.empty else rows.mesh
    if not mesh.explicit_axes:
        return x @ kernel
    spec = rows.spec if like is not None else jax.P(*rows.spec[:2], columns.spec[1])
    return jnp.matmul(x, kernel, out_sharding=jax.NamedSharding(mesh, spec))
