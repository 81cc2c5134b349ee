"""The Gated DeltaNet layer."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from q7x2_jax._blocks.linear_attention import AXES, Dims, GatedDeltaNetCache, gated_delta_net
from q7x2_jax._blocks.padding import Padding
from q7x2_jax._core.checks import Sizes, as_arrays, check_count, check_segments_alone
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import (
    check_options,
    mask_with_offsets_error,
)
from q7x2_jax.nn import _parameters, _transformers
from q7x2_jax.nn._parameters import MeshAxes
from q7x2_jax.parallel._peers import AxisName, Peers

_LECUN_NORMAL = jax.nn.initializers.lecun_normal()


class GatedDeltaNet(nnx.Module):
    """The linear-attention layer of Qwen3-Next, Qwen3.5, Qwen4 and OLMo-Hybrid.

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

    q_kernel: nnx.Param
    k_kernel: nnx.Param
    v_kernel: nnx.Param
    z_kernel: nnx.Param
    b_kernel: nnx.Param
    a_kernel: nnx.Param
    q_conv: nnx.Param
    k_conv: nnx.Param
    v_conv: nnx.Param
    a_log: nnx.Param
    dt_bias: nnx.Param
    norm_scale: nnx.Param
    out_kernel: nnx.Param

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
        kernel_init: Initializer = _LECUN_NORMAL,
        sharding: Mapping[str, MeshAxes] | None = None,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_options(
            hidden_size=hidden_size,
            num_k_heads=num_k_heads,
            num_v_heads=num_v_heads,
            head_k_dim=head_k_dim,
            head_v_dim=head_v_dim,
            conv_kernel_size=conv_kernel_size,
            eps=eps,
            gate_activation=gate_activation,
            allow_neg_eigval=allow_neg_eigval,
            implementation=implementation,
        )
        _parameters.check_sharding(sharding)
        self.hidden_size, self.conv_kernel_size = int(hidden_size), int(conv_kernel_size)
        self.num_k_heads, self.num_v_heads = int(num_k_heads), int(num_v_heads)
        self.head_k_dim, self.head_v_dim = int(head_k_dim), int(head_v_dim)
        self.eps = float(eps)
        self.gate_activation = gate_activation
        self.allow_neg_eigval = bool(allow_neg_eigval)
        self.dtype = None if dtype is None else _parameters.float_dtype("dtype", dtype)
        self.param_dtype = _parameters.float_dtype("param_dtype", param_dtype)
        self.implementation = implementation
        self._format = _transformers.Format()

        for name in AXES:
            key = rngs.params()
            value = _parameters.initial_value(name, self._dims, key, self.param_dtype, kernel_init)
            setattr(self, name, _parameters.as_param(name, value, sharding))

    @classmethod
    def from_transformers(
        cls,
        config: Mapping[str, Any],
        weights: Mapping[str, Any],
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        sharding: Mapping[str, MeshAxes] | None = None,
        implementation: Implementation | None = None,
    ) -> Self:
        """A copy of a layer of Qwen3-Next, Qwen3.5, Qwen4, OLMo-Hybrid or Lara-mini.

        Args:
            config: The model's `config.json` as a dict.
            weights: One layer's NumPy arrays, JAX arrays or torch tensors, under the names that
                follow `linear_attn.` in the checkpoint or the `state_dict`.
            dtype: As for the constructor, and so are the options after it.
        """
        source, arguments = _transformers.read_config(config)
        _parameters.check_sharding(sharding)
        arguments |= {"dtype": dtype, "param_dtype": param_dtype, "implementation": implementation}
        layer = nnx.eval_shape(lambda: cls(**arguments, rngs=nnx.Rngs(0)))
        layer._format = source
        for name, value in _transformers.read_weights(source.layout, weights, layer._dims).items():
            copy = jnp.array(value, layer.param_dtype)
            setattr(layer, name, _parameters.as_param(name, copy, sharding))
        return layer

    def to_transformers(self, config: Mapping[str, Any] | None = None) -> dict[str, Array]:
        """The weights, named and shaped as in the `state_dict` of transformers' layer.

        Layers that are stacked for a scan keep their axis in front.

        Args:
            config: The `config.json` of the model that will read them. By default, the one that
                `from_transformers` got, or else Qwen3.5's.

        Raises:
            ValueError: If that model would run the weights with other sizes, or another `eps`,
                `gate_activation` or `allow_neg_eigval`.
        """
        target, expected = self._format, self._format._asdict()
        if config is not None:
            target, expected = _transformers.read_config(config)
        for name, value in expected.items():
            if name != "layout" and getattr(self, name) != value:
                raise ValueError(
                    f"the layer has {name}={getattr(self, name)!r}, which weights cannot record, "
                    f"and a {target.layout} model would use {value!r}. Pass to_transformers the "
                    "config of a model that agrees with the layer."
                )
        parameters = {name: getattr(self, name).get_value() for name in AXES}
        return _transformers.write_weights(target.layout, parameters, self._dims)

    def init_cache(self, batch_size: int, *, batch_axis: MeshAxes = None) -> GatedDeltaNetCache:
        """The cache of `batch_size` sequences that have no tokens yet.

        Its heads are sharded as the layer's are, and its rows over the mesh axes `batch_axis`.
        """
        check_count("batch_size", batch_size, least=0)
        conv, recurrent = self._dims.cache_shapes(int(batch_size))
        # Without a `dtype` the activations' is not known yet, and float32 holds any of them.
        conv_dtype = jnp.float32 if self.dtype is None else self.dtype
        zeros = partial(_parameters.zeros_beside, self.a_log.get_value(), batch_axis)
        return GatedDeltaNetCache(
            zeros(conv, conv_dtype, heads=2), zeros(recurrent, jnp.float32, heads=1)
        )

    def __call__(
        self,
        x: Float[Array, "B T D"],
        *,
        attention_mask: Shaped[Array, "B *ones S"] | None = None,
        cu_seqlens: Int[Array, "*B offsets"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        cache: GatedDeltaNetCache | None = None,
        axis_name: AxisName | None = None,
    ) -> tuple[Float[Array, "B T D"], GatedDeltaNetCache | None]:
        """Runs the layer over whole sequences, or over their next tokens if there is a cache.

        Args:
            x: The tokens. Padding may hold anything, and gets 0 as output and gradient.
            attention_mask: `[B, S]` or `[B, 1, 1, S]`, with 1 for a real token. The last T columns
                count. Masked tokens are skipped wherever they are. Other values than 0 and 1
                raise; if they are traced or on a GPU, their rows are NaN instead.
            cu_seqlens: Offsets of packed sequences, as for `chunk_gated_delta_rule`, in place of a
                mask. The cache then has B·N rows.
            segment_ids: In place of both, and without a cache or `axis_name`. A sequence starts
                wherever the id changes, and 0 is padding.
            cache: From `init_cache` or from the call before.
            axis_name: Inside `jax.shard_map`, the mesh axis over which x's tokens are spread. The
                offsets and the cache are those of whole rows. A mask is cut like x, or is whole.

        Returns:
            The output, and the cache after these tokens, or None if none was given.
        """
        (x,) = as_arrays(x)
        check_segments_alone(
            segment_ids, cu_seqlens, attention_mask=attention_mask, cache=cache, axis_name=axis_name
        )
        peers = None if axis_name is None else Peers.along(axis_name)
        self._check(x, attention_mask, cu_seqlens, segment_ids, cache, peers)
        padding = Padding.of(x, attention_mask, cu_seqlens, segment_ids, peers)
        dtype = jnp.promote_types(x.dtype, self.param_dtype) if self.dtype is None else self.dtype
        return gated_delta_net(
            {name: getattr(self, name)[...] for name in AXES},
            jnp.asarray(x, dtype),
            padding,
            cache,
            eps=self.eps,
            gate_activation=self.gate_activation,
            allow_neg_eigval=self.allow_neg_eigval,
            implementation=self.implementation,
            peers=peers,
        )

    @property
    def _dims(self) -> Dims:
        return Dims(
            D=self.hidden_size,
            Hk=self.num_k_heads,
            G=self.num_v_heads // self.num_k_heads,
            K=self.head_k_dim,
            V=self.head_v_dim,
            W=self.conv_kernel_size,
        )

    def _check(
        self, x: Any, mask: Any, cu_seqlens: Any, segment_ids: Any, cache: Any, peers: Peers | None
    ) -> None:
        if (shape := self.q_kernel.shape) != (whole := self._dims.shape("q_kernel")):
            raise ValueError(
                f"q_kernel must have shape {list(whole)}, got {list(shape)}. If shard_map cut it, "
                "leave the parameters' mesh axes out of its axis_names."
            )
        if mask is not None and cu_seqlens is not None:
            raise mask_with_offsets_error()
        dims = self._dims
        sizes = Sizes(dims._asdict(), Hv=self.num_v_heads)
        sizes.update({"W-1": dims.W - 1, "2K+GV": 2 * dims.K + dims.G * dims.V})
        sizes.floats("x", x, "B T D")
        if segment_ids is not None:
            sizes.integers("segment_ids", segment_ids, "B T")
        sizes["T"] *= 1 if peers is None else peers.count
        sizes.packing(cu_seqlens)
        if cache is not None:
            if not isinstance(cache, GatedDeltaNetCache):
                raise TypeError(
                    f"cache must be a GatedDeltaNetCache, as from init_cache, got "
                    f"{type(cache).__name__}"
                )
            sizes.floats("cache.conv", cache.conv, "sequences W-1 Hk 2K+GV")
            sizes.floats("cache.recurrent", cache.recurrent, "sequences Hv K V")
