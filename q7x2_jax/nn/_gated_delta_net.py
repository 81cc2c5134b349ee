"""The Gated DeltaNet layer.

q, k, v, z, b and a each have their own projection, and q, k and v their own convolution. A kernel's
operands are dense, so cutting them out of one wide array would copy them.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from q7x2_jax import parallel
from q7x2_jax._core.checks import Sizes, as_arrays, check_count, check_segments_alone
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import (
    check_options,
    is_decode_step,
    mask_with_offsets_error,
    unless_mosaic,
)
from q7x2_jax._ops.conv.op import causal_conv1d
from q7x2_jax._ops.delta_rule.chunked import chunk_gated_delta_rule
from q7x2_jax._ops.delta_rule.recurrent import recurrent_gated_delta_rule
from q7x2_jax._ops.gated_norm.op import gated_rmsnorm
from q7x2_jax._ops.gating.op import gdn_gates
from q7x2_jax.nn import _padding, _parameters, _transformers
from q7x2_jax.nn._parameters import Dims, MeshAxes
from q7x2_jax.parallel._peers import AxisName, Peers

_LECUN_NORMAL = jax.nn.initializers.lecun_normal()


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
        self.dtype = None if dtype is None else _float_dtype("dtype", dtype)
        self.param_dtype = _float_dtype("param_dtype", param_dtype)
        self.implementation = implementation
        self._format = _transformers.Format()

        for name in _parameters.AXES:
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
        parameters = {name: getattr(self, name).get_value() for name in _parameters.AXES}
        return _transformers.write_weights(target.layout, parameters, self._dims)

    def init_cache(self, batch_size: int, *, batch_axis: MeshAxes = None) -> GatedDeltaNetCache:
        """The cache of `batch_size` sequences that have no tokens yet.

        Its heads are sharded as the layer's are, and its rows over the mesh axes `batch_axis`.
        """
        check_count("batch_size", batch_size, least=0)
        rows, dims = int(batch_size), self._dims
        # Without a `dtype` the activations' is not known yet, and float32 holds any of them.
        conv_dtype = jnp.float32 if self.dtype is None else self.dtype
        zeros = partial(_parameters.zeros_beside, self.a_log.get_value(), batch_axis)
        return GatedDeltaNetCache(
            zeros((rows, dims.W - 1, dims.Hk, 2 * dims.K + dims.G * dims.V), conv_dtype, heads=2),
            zeros((rows, self.num_v_heads, dims.K, dims.V), jnp.float32, heads=1),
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
        (batch, length, _), dims = x.shape, self._dims
        padding = _padding.Padding.of(x, attention_mask, cu_seqlens, segment_ids, peers)
        offsets = padding.offsets
        masking_peers = None if attention_mask is None else peers

        dtype = self.dtype
        x = jnp.asarray(x, jnp.promote_types(x.dtype, self.param_dtype) if dtype is None else dtype)
        x = padding.remove(x)
        kernels = self.q_kernel, self.k_kernel, self.v_kernel, self.z_kernel
        # XLA would merge products that share x, and so copy their weights and results at each call.
        apart = jax.lax.optimization_barrier
        q, k, v, z, b, a = (
            _project(*apart((x, kernel[...].astype(x.dtype).reshape(dims.D, -1))))
            for kernel in (*kernels, self.b_kernel, self.a_kernel)
        )
        past = None if cache is None else cache.conv
        convolve: Any = causal_conv1d
        if masking_peers is not None:
            convolve = partial(_convolve_masked_parts, masking_peers)
        elif peers is not None:
            convolve = partial(parallel.causal_conv1d, axis_name=peers.axis_name)
        (q, k, v), conv = self._convolve(convolve, (q, k, v), offsets, past)
        beta, g = gdn_gates(
            b,
            a,
            self.a_log[...].reshape(-1),
            self.dt_bias[...].reshape(-1),
            beta_scale=2.0 if self.allow_neg_eigval else 1.0,
            implementation=unless_mosaic(self.implementation),
        )
        if masking_peers is not None:
            # A device's padding lies inside the row, so it must neither decay nor write.
            is_real = (jnp.arange(length)[None] >= offsets[:, :1])[..., None]
            beta, g, offsets = jnp.where(is_real, beta, 0), jnp.where(is_real, g, 0), None
        decoding = cache is not None and is_decode_step(length, offsets)
        o, recurrent = self._rule(decoding, axis_name)(
            q.reshape(batch, length, dims.Hk, dims.K),
            k.reshape(batch, length, dims.Hk, dims.K),
            v.reshape(batch, length, self.num_v_heads, dims.V),
            g=g,
            beta=beta,
            initial_state=None if cache is None else cache.recurrent,
            output_final_state=cache is not None,
            cu_seqlens=offsets,
            normalize_qk=True,
        )
        o = gated_rmsnorm(
            o,
            z.reshape(o.shape),
            self.norm_scale[...],
            eps=self.eps,
            activation=self.gate_activation,
            implementation=unless_mosaic(self.implementation),
        )
        y = _project(
            o.reshape(z.shape), self.out_kernel[...].astype(x.dtype).reshape(-1, dims.D), x
        )
        y = padding.restore(y)
        return y, None if conv is None or recurrent is None else GatedDeltaNetCache(conv, recurrent)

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

    def _rule(self, decoding: bool, axis_name: Any) -> Any:
        """The form of the delta rule that suits a call."""
        own = self.implementation
        if axis_name is not None:
            return partial(parallel.chunk_gated_delta_rule, axis_name=axis_name, implementation=own)
        if decoding:
            return partial(recurrent_gated_delta_rule, implementation=unless_mosaic(own))
        return partial(chunk_gated_delta_rule, implementation=own)

    def _convolve(
        self, convolve: Any, qkv: tuple[Array, ...], offsets: Any, past: Array | None
    ) -> tuple[list[Array], Array | None]:
        """The convolved q, k and v, and the cache's next `conv` in the dtype of this one."""
        dims, outputs, states = self._dims, [], []
        parts: Any = [None] * 3 if past is None else jnp.split(past, [dims.K, 2 * dims.K], axis=3)
        for x, taps, part in zip(qkv, (self.q_conv, self.k_conv, self.v_conv), parts, strict=True):
            y, state = convolve(
                x,
                taps[...].reshape(-1, dims.W),
                initial_state=None if part is None else part.reshape(*part.shape[:2], x.shape[2]),
                output_final_state=part is not None,
                cu_seqlens=offsets,
                implementation=unless_mosaic(self.implementation),
            )
            outputs.append(y)
            if state is not None:
                states.append(state.reshape(part.shape).astype(part.dtype))
        return outputs, jnp.concatenate(states, axis=3) if states else None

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


def _convolve_masked_parts(
    peers: Peers, x: Array, weight: Array, *, initial_state: Any, cu_seqlens: Array, **options: Any
) -> tuple[Array, Array | None]:
    """`causal_conv1d` on rows that are spread over `peers`, each part with offsets of its own."""
    past = initial_state
    if past is None:
        past = jnp.zeros_like(x, shape=(len(x), weight.shape[1] - 1, x.shape[2]))
    before, last = _padding.past_tokens(peers, x, cu_seqlens, past)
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


def _float_dtype(name: str, value: Any) -> Any:
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype.name not in ("float32", "bfloat16", "float16"):
        raise TypeError(f"{name} must be float32, bfloat16 or float16, got {value!r}")
    return dtype
