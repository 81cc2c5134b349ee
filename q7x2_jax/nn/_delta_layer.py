"""What the two linear-attention layers share: all but their constructors."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from q7x2_jax._blocks.linear_attention import Dims, GatedDeltaNetCache, gated_delta_net
from q7x2_jax._blocks.padding import Padding
from q7x2_jax._core.checks import (
    Sizes,
    Spec,
    as_arrays,
    as_int32,
    check_count,
    check_mask_without_cache,
    check_segments_alone,
    check_tree_alone,
)
from q7x2_jax._core.configs.stack import LayerOptions
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import adapter_for
from q7x2_jax._core.layer_checks import DeltaSettings, check_mask_alone, check_uncut
from q7x2_jax._core.pool_checks import SlotIndices, check_layer_pool, check_pool_use
from q7x2_jax.nn import _config, _parameters, _transformers
from q7x2_jax.nn._parameters import MeshAxes
from q7x2_jax.parallel._peers import AxisName, Peers

LECUN_NORMAL = jax.nn.initializers.lecun_normal()


class DeltaLayer(DeltaSettings, nnx.Module):
    _has_channel_gates: ClassVar[bool]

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

    def _set_up(
        self,
        options: LayerOptions,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        kernel_init: Initializer,
        sharding: Mapping[str, MeshAxes] | None,
        rngs: nnx.Rngs,
    ) -> None:
        _parameters.check_sharding(sharding)
        self._dims = dims = Dims(
            D=self.hidden_size,
            Hk=self.num_k_heads,
            G=self.num_v_heads // self.num_k_heads,
            K=self.head_k_dim,
            V=self.head_v_dim,
            W=self.conv_kernel_size,
            has_channel_gates=self._has_channel_gates,
            R=self.head_k_dim if self.low_rank else None,
            full_rank_gate=self.full_rank_gate,
        )
        self.eps, self.gate_activation = float(options.eps), options.gate_activation
        self.dtype = None if dtype is None else _parameters.float_dtype("dtype", dtype)
        self.param_dtype = _parameters.float_dtype("param_dtype", param_dtype)
        self._layout, self._their_options = _config.usual_model(dims)

        for name, axes in dims.axes.items():
            key = rngs.params()
            value = _parameters.initial_value(name, dims, key, self.param_dtype, kernel_init)
            setattr(self, name, _parameters.as_param(axes, value, sharding))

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
        batch_invariant: bool = False,
    ) -> Self:
        """A copy of a layer of one of the models that the class names.

        Args:
            config: The model's `config.json` as a dict.
            weights: One layer's NumPy arrays, JAX arrays or torch tensors, under the names that
                follow the layer's own, such as `linear_attn.`, in a checkpoint or `state_dict`.
            dtype: As for the constructor, and so are the options after it.
        """
        layout, arguments = _config.read_config(config, cls._has_channel_gates)
        _parameters.check_sharding(sharding)
        arguments |= {"dtype": dtype, "param_dtype": param_dtype, "implementation": implementation}
        arguments["batch_invariant"] = batch_invariant
        layer = nnx.eval_shape(lambda: cls(**arguments | {"rngs": nnx.Rngs(0)}))
        layer._layout, layer._their_options = layout, layer._options
        for name, value in _transformers.read_weights(layout, weights, layer._dims).items():
            copy = jnp.array(value, layer.param_dtype)
            setattr(layer, name, _parameters.as_param(layer._dims.axes[name], copy, sharding))
        return layer

    def to_transformers(self, config: Mapping[str, Any] | None = None) -> dict[str, Array]:
        """The weights, named and shaped as in the `state_dict` of transformers' layer.

        Layers that are stacked for a scan keep their axis in front.

        Args:
            config: The `config.json` of the model that will read them. By default, the one that
                `from_transformers` got, or else that of Qwen3.5, Kimi Linear, Kimi K3 or
                Ling-3.0.

        Raises:
            ValueError: If that model would run the weights with other sizes, or another `eps`,
                `gate_activation`, `allow_neg_eigval` or `lower_bound`.
        """
        layout, expected = self._layout, self._their_options._asdict()
        if config is not None:
            layout, expected = _config.read_config(config, self._has_channel_gates)
        for name, value in expected.items():
            if getattr(self, name) != value:
                raise ValueError(
                    f"the layer has {name}={getattr(self, name)!r}, which weights cannot record, "
                    f"and a {layout} model would use {value!r}. Pass to_transformers the "
                    "config of a model that agrees with the layer."
                )
        parameters = {name: getattr(self, name).get_value() for name in self._dims.axes}
        return _transformers.write_weights(layout, parameters, self._dims)

    def init_cache(self, batch_size: int, *, batch_axis: MeshAxes = None) -> GatedDeltaNetCache:
        """The cache of `batch_size` sequences that have no tokens yet.

        Its heads are sharded as the layer's are, and its rows over the mesh axes `batch_axis`.
        """
        check_count("batch_size", batch_size, least=0)
        conv, recurrent = self._dims.cache_shapes(int(batch_size), self.batch_invariant)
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
        parents: Int[Array, "*B parents"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        cache: GatedDeltaNetCache | None = None,
        axis_name: AxisName | None = None,
        state_indices: Int[Array, " sequences"] | Int[Array, "sequences depth"] | None = None,
        start_indices: Int[Array, " sequences"] | None = None,
        snapshot_at: Int[Array, " sequences"] | None = None,
        snapshot_indices: Int[Array, " sequences"] | None = None,
    ) -> tuple[Float[Array, "B T D"], GatedDeltaNetCache | None]:
        """Runs the layer over whole sequences, or over their next tokens if there is a cache.

        Args:
            x: The tokens. Padding may hold anything, and gets 0 as output and gradient.
            attention_mask: `[B, T]` or `[B, 1, 1, T]`, with 1 for a real token. With a cache, the
                columns of earlier calls may come first. Masked tokens are skipped wherever they
                are. Other values than 0 and 1 raise, and so do float zeros alone; if they are
                traced or on a GPU, their rows are NaN instead.
            cu_seqlens: Offsets of packed sequences, as for `chunk_gated_delta_rule`, in place of a
                mask. The cache then has B·N rows.
            parents: They make those sequences a prefix tree, as for `chunk_gated_delta_rule`. It
                goes with no pool and no `axis_name`.
            segment_ids: In place of a mask and offsets, and likewise without those two. A sequence
                starts wherever the id changes, and 0 is padding. A row's first sequence goes on
                from its cache, and its last gives the next.
            cache: From `init_cache` or from the call before.
            axis_name: Inside `jax.shard_map`, the mesh axis over which x's tokens are spread. The
                offsets and the cache are those of whole rows. A mask is cut like x, or is whole.
            state_indices: With them the cache is a pool, as for the rules. They hold a slot for
                each sequence, or for each of its tokens. Donate the pool to update it in place.
            start_indices: As for the rules.
            snapshot_at: Likewise.
            snapshot_indices: Likewise.

        Returns:
            The output, and the cache after these tokens, or None if none was given.
        """
        (x,) = as_arrays(x)
        others = {"axis_name": axis_name, "state_indices": state_indices}
        check_segments_alone(segment_ids, cu_seqlens, attention_mask=attention_mask, **others)
        check_tree_alone(parents, cu_seqlens, **others)
        check_uncut(self.batch_invariant, axis_name=axis_name)
        peers = None if axis_name is None else Peers.along(axis_name)
        indices = SlotIndices(state_indices, start_indices, snapshot_at, snapshot_indices)
        check_layer_pool(indices, cache, axis_name)
        self._check(x, attention_mask, cu_seqlens, segment_ids, cache, peers, indices)
        padding, slots = Padding.of(x, attention_mask, cu_seqlens, segment_ids, peers), None
        if attention_mask is not None and cache is None:
            length = x.shape[1] * (1 if peers is None else peers.count)
            check_mask_without_cache(attention_mask.shape[-1], length)
        if state_indices is not None:
            slots = jax.tree.map(as_int32, indices)
            padding = padding.without_rows(slots.state, x.shape)
        dtype = jnp.promote_types(x.dtype, self.param_dtype) if self.dtype is None else self.dtype
        return gated_delta_net(
            {name: getattr(self, name)[...] for name in self._dims.axes},
            jnp.asarray(x, dtype),
            padding,
            cache,
            self._options,
            implementation=self.implementation,
            peers=peers,
            indices=slots,
            adapt=adapter_for(jnp, parents, segment_ids, cache),
            batch_invariant=self.batch_invariant,
        )

    @property
    def _options(self) -> LayerOptions:
        return LayerOptions(self.eps, self.gate_activation, self.allow_neg_eigval, self.lower_bound)

    def _check(
        self,
        x: Array,
        mask: Array | None,
        cu_seqlens: Array | None,
        segment_ids: Array | None,
        cache: GatedDeltaNetCache | None,
        peers: Peers | None,
        indices: SlotIndices,
    ) -> None:
        if (shape := self.q_kernel.shape) != (whole := self._dims.shape("q_kernel")):
            raise ValueError(
                f"q_kernel must have shape {list(whole)}, got {list(shape)}. If shard_map cut it, "
                "leave the parameters' mesh axes out of its axis_names."
            )
        check_mask_alone(mask, cu_seqlens)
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
            rows = "sequences" if indices.state is None else "P"
            sizes.floats("cache.conv", cache.conv, f"{rows} W-1 Hk 2K+GV")
            sizes["R"] = dims.cache_shapes(0, True)[1][2]
            state = "R" if self.batch_invariant else "K V"
            sizes.floats("cache.recurrent", cache.recurrent, f"{rows} Hv {state}")
        if indices.state is not None:
            unread = Spec((sizes["B"], 2), jnp.int32)
            check_pool_use(sizes, indices, cu_seqlens if mask is None else unread, by_token=True)
