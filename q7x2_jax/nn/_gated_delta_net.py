"""The Gated DeltaNet layer."""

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


class GatedDeltaNet(DeltaLayer):
    """The linear-attention layer of Qwen3-Next, Qwen3.5, Qwen4, OLMo-Hybrid and Lara-mini.

    Args:
        hidden_size: The width of the input and the output.
        num_k_heads: The number of query and key heads.
        num_v_heads: The number of value heads, a multiple of `num_k_heads`.
        head_k_dim: The size of a query or key head.
        head_v_dim: The size of a value head.
        conv_kernel_size: The taps of the short convolution, from 2 to 8.
        eps: The epsilon of the output's RMS norm, above 0.
        gate_activation: The output gate's, `"silu"` or `"sigmoid"`.
        allow_neg_eigval: Whether to double beta, so that a token can flip a part of the state.
        dtype: The activations' dtype. By default, what the input's and the parameters' promote to.
        param_dtype: The parameters' dtype.
        kernel_init: Initialises each projection as an `[inputs, outputs]` matrix.
        sharding: Maps `"embed"` and `"heads"` to mesh axes, which become the parameters' metadata.
        implementation: `"triton"` or `"xla"` for every op, `"mosaic"` for the chunked rule alone,
            or None for the fastest that fit.
        batch_invariant: Whether a token gets the same bits between the projections in any batch,
            and however its sequence is split into calls. The cache's states are then resumable.
        rngs: The source of the first values.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> from flax import nnx
        >>> layer = q7x2_jax.nn.GatedDeltaNet(
        ...     32, num_k_heads=2, num_v_heads=4, head_k_dim=16, head_v_dim=8, rngs=nnx.Rngs(0)
        ... )
        >>> y, cache = layer(jnp.ones((3, 1, 32)), cache=layer.init_cache(3))
        >>> y.shape, cache.recurrent.shape
        ((3, 1, 32), (3, 4, 16, 8))
    """

    _has_channel_gates = False

    def __init__(
        self,
        hidden_size: int,
        *,
        num_k_heads: int,
        num_v_heads: int,
        head_k_dim: int,
        head_v_dim: int,
        conv_kernel_size: int = 4,
        eps: float = 1e-6,
        gate_activation: Literal["silu", "sigmoid"] = "silu",
        allow_neg_eigval: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = LECUN_NORMAL,
        sharding: Mapping[str, MeshAxes] | None = None,
        implementation: Implementation | None = None,
        batch_invariant: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        options = LayerOptions(eps, gate_activation, allow_neg_eigval)
        self._set_options(hidden_size, conv_kernel_size, options, implementation, batch_invariant)
        self._set_heads(num_k_heads, num_v_heads, head_k_dim, head_v_dim)
        self._set_up(options, dtype, param_dtype, kernel_init, sharding, rngs)
