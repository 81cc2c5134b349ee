"""The Kimi delta attention layer."""

from collections.abc import Mapping
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from q7x2_jax._core.configs.stack import LayerOptions
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax.nn._delta_layer import LECUN_NORMAL, DeltaLayer
from q7x2_jax.nn._parameters import MeshAxes


class KimiDeltaAttention(DeltaLayer):
    """The linear-attention layer of Kimi Linear, Kimi K3, GLM-5.3-Flash and Ling-3.0.

    Its state decays at a rate for each key channel. The other options, the methods, the call and
    the cache are those of `GatedDeltaNet`.

    Args:
        hidden_size: The width of the input and the output.
        num_heads: The number of heads of q, k and v.
        head_dim: Their size.
        low_rank: Whether the decay and the output gate pass through `head_dim` channels.
        full_rank_gate: Whether the output gate is one projection all the same, as in Kimi K3.
        lower_bound: A negative bound on the log of a token's decay, as for the rules, or None.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> from flax import nnx
        >>> layer = q7x2_jax.nn.KimiDeltaAttention(32, num_heads=2, head_dim=8, rngs=nnx.Rngs(0))
        >>> y, cache = layer(jnp.ones((3, 1, 32)), cache=layer.init_cache(3))
        >>> y.shape, cache.recurrent.shape
        ((3, 1, 32), (3, 2, 8, 8))
    """

    _has_channel_gates = True

    def __init__(
        self,
        hidden_size: int,
        *,
        num_heads: int,
        head_dim: int,
        conv_kernel_size: int = 4,
        eps: float = 1e-5,
        low_rank: bool = True,
        full_rank_gate: bool = False,
        lower_bound: float | None = None,
        gate_activation: Literal["silu", "sigmoid"] = "sigmoid",
        allow_neg_eigval: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = LECUN_NORMAL,
        sharding: Mapping[str, MeshAxes] | None = None,
        implementation: Implementation | None = None,
        batch_invariant: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        options = LayerOptions(eps, gate_activation, allow_neg_eigval, lower_bound)
        self._set_options(hidden_size, conv_kernel_size, options, implementation, batch_invariant)
        self._set_channel_heads(num_heads, head_dim, low_rank, full_rank_gate)
        self._set_up(options, dtype, param_dtype, kernel_init, sharding, rngs)
