"""The linear-attention layers, and the shapes of their weights and their cache.

q, k, v, z, b and a each have their own projection, and q, k and v their own convolution. A kernel's
operands are dense, so cutting them out of one wide array would copy them.

The weights' names and shapes are a stored format. Value heads are laid out as `[Hk, G]`, the G of
them that read each key head, so that cutting any weight along Hk leaves a device with whole groups.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.common.slots import SlotIndices
from pallas_kernels.mixer_step import MixerInputs, MixerOptions
from q7x2_jax import parallel
from q7x2_jax._blocks.common import project_each
from q7x2_jax._blocks.padding import Padding, past_tokens
from q7x2_jax._core.checks import sequences_in_row
from q7x2_jax._core.configs.stack import LayerOptions, LinearAttention
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import (
    Adapter,
    Memory,
    StatefulOp,
    is_decode_step,
    state_shape,
    suits_one_kernel,
    unless_mosaic,
)
from q7x2_jax._ops.conv.op import causal_conv1d
from q7x2_jax._ops.delta_rule.chunked import chunk_gated_delta_rule
from q7x2_jax._ops.mixer.op import step
from q7x2_jax._ops.mixer.sequence import mix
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


_CHANNEL_AXES = AXES | {"a_kernel": "D Hk G K", "dt_bias": "Hk G K"}
_LOW_RANK_AXES = _CHANNEL_AXES | {
    "z_kernel": "R Hk G V",
    "a_kernel": "R Hk G K",
    "z_down_kernel": "D R",
    "a_down_kernel": "D R",
}
_LOW_RANK_DECAY_AXES = _CHANNEL_AXES | {"a_kernel": "R Hk G K", "a_down_kernel": "D R"}


class Dims(NamedTuple):
    """The sizes of the weights' axes. The decay and the output gate may pass through R channels."""

    D: int
    Hk: int
    G: int
    K: int
    V: int
    W: int
    has_channel_gates: bool
    R: int | None
    full_rank_gate: bool

    @classmethod
    def of(cls, hidden: int, heads: LinearAttention) -> "Dims":
        return cls(
            D=hidden,
            Hk=heads.k_heads,
            G=heads.v_heads // heads.k_heads,
            K=heads.k_dim,
            V=heads.v_dim,
            W=heads.taps,
            has_channel_gates=heads.has_channel_gates,
            R=heads.k_dim if heads.low_rank else None,
            full_rank_gate=heads.full_rank_gate,
        )

    @property
    def axes(self) -> dict[str, str]:
        """Of each weight, by its name."""
        if self.R:
            return _LOW_RANK_DECAY_AXES if self.full_rank_gate else _LOW_RANK_AXES
        return _CHANNEL_AXES if self.has_channel_gates else AXES

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(getattr(self, axis) for axis in self.axes[name].split())

    def cache_shapes(
        self, rows: int, batch_invariant: bool = False
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        conv = rows, self.W - 1, self.Hk, 2 * self.K + self.G * self.V
        state = state_shape(self.K, self.V, self.has_channel_gates, batch_invariant)
        return conv, (rows, self.Hk * self.G, *state)


class GatedDeltaNetCache(NamedTuple):
    """What a layer carries from one call to the next, with a row for each sequence or slot.

    Attributes:
        conv: The convolutions' last W−1 inputs, oldest first. Each key head has its channels of q,
            of k, and of its G = Hv / Hk value heads, in that order. Unlike the torch layer's
            flat channels, these can be sharded over the heads.
        recurrent: The delta rule's states, in float32. A `batch_invariant` layer's are resumable,
            and `[sequences, Hv, R]`.
    """

    conv: Float[Array, "sequences W-1 Hk 2*K+G*V"]
    recurrent: Float[Array, "sequences Hv K V"]


def gated_delta_net(
    weights: Mapping[str, Array],
    x: Float[Array, "B T D"],
    padding: Padding,
    cache: GatedDeltaNetCache | None,
    layer: LayerOptions,
    *,
    implementation: Implementation | None = None,
    peers: Peers | None = None,
    indices: SlotIndices | None = None,
    adapt: Adapter | None = None,
    batch_invariant: bool = False,
) -> tuple[Float[Array, "B T D"], GatedDeltaNetCache | None]:
    """The layer's output in x's dtype, and its next cache.

    `peers` share the rows' tokens. With `indices`, the cache is a pool.
    """
    key_size, value_size = weights["k_kernel"].shape[2], weights["v_kernel"].shape[3]
    options = MixerOptions(
        key_size, 1.0 + layer.allow_neg_eigval, layer.lower_bound, layer.eps, layer.gate_activation
    )
    x, others = padding.remove(x), unless_mosaic(implementation)
    inputs = _mixer_inputs(weights, x, others)
    conv, recurrent = cache or (None, None)
    memory = Memory(conv, recurrent, padding.offsets, indices)
    count = x.shape[0] * sequences_in_row(padding.offsets) * inputs.b.shape[2]
    is_small = suits_one_kernel(count, key_size, value_size)
    run = partial(mix, inputs, memory, options, implementation, batch_invariant=batch_invariant)
    if peers is not None:
        convolve, rule = _across(peers, padding)
        mixed = run(convolve=convolve, rule=rule)
    elif adapt is not None:
        mixed = run(convolve=adapt(causal_conv1d), rule=adapt(chunk_gated_delta_rule))
    elif cache and is_small and is_decode_step(x.shape[1], indices) and not batch_invariant:
        mixed = step(inputs, memory, options, others)
    else:
        mixed = run()
    y, conv, recurrent = mixed.y.reshape(inputs.v.shape), mixed.conv, mixed.recurrent
    kernel = weights["out_kernel"].reshape(y.shape[2], -1)
    (y,) = project_each("btn,nd->btd", y, [kernel], others, partial(_einsum, like=x))
    after = None if conv is None or recurrent is None else GatedDeltaNetCache(conv, recurrent)
    return padding.restore(y), after


def _mixer_inputs(
    weights: Mapping[str, Array], x: Array, implementation: Implementation | None
) -> MixerInputs:
    def project(x: Array, *names: str) -> list[Array]:
        kernels = (weights[f"{name}_kernel"] for name in names)
        matrices = [w.reshape(len(w), -1) for w in kernels]
        return project_each("btd,dn->btn", x, matrices, implementation, _einsum)

    z_first, a_first = (f"{x}_down" if f"{x}_down_kernel" in weights else x for x in "za")
    q, k, v, z, b, a = project(x, "q", "k", "v", z_first, "b", a_first)
    z = z if z_first == "z" else project(z, "z")[0]
    a = a if a_first == "a" else project(a, "a")[0]
    per_channel = weights["dt_bias"].shape[2:]
    return MixerInputs(
        q=q,
        k=k,
        v=v,
        z=z.reshape(*b.shape, weights["norm_scale"].size),
        b=b,
        g=a.reshape(*b.shape, *per_channel),
        q_conv=weights["q_conv"].reshape(q.shape[2], -1),
        k_conv=weights["k_conv"].reshape(k.shape[2], -1),
        v_conv=weights["v_conv"].reshape(v.shape[2], -1),
        a_log=weights["a_log"].reshape(-1),
        dt_bias=weights["dt_bias"].reshape(-1, *per_channel),
        norm_weight=weights["norm_scale"],
    )


def _across(peers: Peers, padding: Padding) -> tuple[StatefulOp, StatefulOp]:
    """The convolution and the rule for rows whose tokens the peers share."""
    rule = partial(parallel.chunk_gated_delta_rule, axis_name=peers.axis_name)
    if padding.is_from_mask:
        return partial(_convolve_masked_parts, peers), partial(_on_masked_parts, rule)
    return partial(parallel.causal_conv1d, axis_name=peers.axis_name), rule


def _on_masked_parts(
    rule: StatefulOp, *qkv: Array, g: Array, beta: Array, cu_seqlens: Array, **options: object
) -> tuple[Array, Array | None]:
    """A device's padding lies inside the row, so it must neither decay nor write."""
    is_real = (jnp.arange(g.shape[1])[None] >= cu_seqlens[:, :1])[..., None]
    no_decay = -jnp.inf if "a_log" in options else 0
    g = jnp.where(jnp.expand_dims(is_real, range(3, g.ndim)), g, no_decay)
    return rule(*qkv, g=g, beta=jnp.where(is_real, beta, 0), **options)


def _convolve_masked_parts(
    peers: Peers,
    x: Array,
    weight: Array,
    *,
    cu_seqlens: Array,
    initial_state: Array | None = None,
    **options: Any,
) -> tuple[Array, Array | None]:
    """`causal_conv1d` on rows that are spread over `peers`, each part with offsets of its own."""
    shape = len(x), weight.shape[1] - 1, x.shape[2]
    past = jnp.zeros_like(x, shape=shape) if initial_state is None else initial_state
    before, last = past_tokens(peers, x, cu_seqlens, past)
    y, _ = causal_conv1d(x, weight, initial_state=before, cu_seqlens=cu_seqlens, **options)
    return y, None if initial_state is None else last


def _einsum(formula: str, x: Array, kernel: Array, *, like: Array | None = None) -> Array:
    """On explicit mesh axes the product is sharded as `like`, or by x's rows and the heads."""
    rows = jax.typeof(x if like is None else like).sharding
    columns = jax.typeof(kernel).sharding
    mesh = columns.mesh if rows.mesh.empty else rows.mesh
    if not mesh.explicit_axes:
        return jnp.einsum(formula, x, kernel)
    spec = rows.spec if like is not None else jax.P(*rows.spec[:2], columns.spec[1])
    return jnp.einsum(formula, x, kernel, out_sharding=jax.NamedSharding(mesh, spec))
