"""What a row does to a state that goes on at another device: `S ↦ M S + S₀`.

It is the summary of the sequence that holds the row's last token. In reverse it is that of the
state's gradient, for the sequence that holds the first, and v stands for dO. If that token is
padding, M is the identity and S₀ is 0.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.delta_rule.triton import passes as triton
from q7x2_jax._core.checks import Spec
from q7x2_jax._core.dispatch import Passes
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.delta_rule import xla
from q7x2_jax._ops.delta_rule.chunked import chunk_gated_delta_rule, mosaic_obstacle, on_hopper
from q7x2_jax._ops.delta_rule.shared import triton_obstacle


def _specs(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> list[Spec]:
    (batch, _, heads, value_size), key_size = v.shape, k.shape[3]
    return [Spec((batch, heads, key_size, x), jnp.float32) for x in (value_size, key_size)]


def _in_xla(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    offsets: Any,
    *,
    reverse: bool,
    **options: Any,
) -> list[Array]:
    """Runs the rule with M as further columns of the state, whose values are 0."""
    (batch, length, heads, size), key_size = v.shape, k.shape[3]
    v = jnp.pad(v, ((0, 0), (0, 0), (0, 0), (0, key_size)))
    state = jnp.eye(key_size, size + key_size, size, dtype=jnp.float32)
    state = jnp.broadcast_to(state, (batch, 1, heads, *state.shape))
    if offsets is not None:
        token = 0 if reverse else length - 1
        holds = (offsets[:, :-1] <= token) & (token < offsets[:, 1:])
        bounds = (jnp.where(holds, x, 0).max(axis=1) for x in (offsets[:, :-1], offsets[:, 1:]))
        offsets = jnp.stack(list(bounds), axis=1)
    arrays = q, k, v, g, beta, None, None, state, offsets
    options |= {"final_state": True, "values_first": False, "lower_bound": None}
    run: Any = (
        partial(xla.backward, *arrays, v, state) if reverse else partial(xla.forward, *arrays)
    )
    return jnp.split(run(**options)[-1][:, 0], [size], axis=3)


summarize_edge = Op(
    chunk_gated_delta_rule,
    "q k v g beta cu_seqlens",
    specs=_specs,
    implementations={
        "xla": Passes(_in_xla),
        "triton": Passes(triton.summarize, obstacle=triton_obstacle),
        "mosaic": Passes(partial(on_hopper, "summarize"), obstacle=mosaic_obstacle),
    },
    separable="h",
    outputs=["b h k v", "b h k k"],
    suffix="_summary",
    has_gradient=False,
)
