"""What the two linear-attention layers share: all but their parameters."""

from collections.abc import Callable, Sequence
from functools import cache as cached
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from q7x2_jax._core.checks import (
    check_count,
    check_mask_without_cache,
    check_segments_alone,
    check_tree_alone,
    sequences_in_row,
)
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import Adapter, Memory, adapter_for, by_head, is_decode_step, state_shape
from q7x2_jax._core.layer_checks import DeltaSettings, check_mask_alone, check_uncut
from q7x2_jax._core.part import Part
from q7x2_jax._core.pool_checks import NAMES, SlotIndices, by_name, check_layer_pool
from torch_bridge import _ops as ops
from torch_bridge._masks import Padding, check_beside, check_offsets
from torch_bridge._mixer import Mixer, Projected, project_each
from torch_bridge.nn._submodules import Convolution, GatedNorm, is_plain
from torch_bridge.parallel._conv import convolve
from torch_bridge.parallel._layer import spread
from torch_bridge.parallel._rule import mix


class GatedDeltaNetCache(NamedTuple):
    """What a layer remembers, with a row for each sequence or slot.

    Attributes:
        conv: `[sequences, W − 1, C]`: the last inputs of the convolution, oldest first. The
            channels are all of q's, of k's and of v's, as the kernel reads them with no copy. The
            Flax layer groups them by key head instead.
        recurrent: `[sequences, Hv, K, V]`, in float32. A `batch_invariant` layer's states are
            resumable, and `[sequences, Hv, R]`.
    """

    conv: Tensor
    recurrent: Tensor


class Parts(NamedTuple):
    """A layer's modules and its decay's parameters.

    Where z or a has a low rank, a second projection follows the first. Without the parameters, `a`
    gives the decay itself.
    """

    qkv: Sequence[nn.Module]
    z: nn.Module
    b: nn.Module
    a: Callable[[Tensor], Tensor]
    a_log: Tensor | None
    dt_bias: Tensor | None
    norm: GatedNorm
    out: nn.Module
    z_up: nn.Module | None = None
    a_up: nn.Module | None = None


class DeltaLayer(DeltaSettings, nn.Module):
    _shown: str  # The attributes that describe its heads.
    _has_channel_gates: bool
    conv1d: Convolution

    def _parts(self) -> Parts:
        raise NotImplementedError

    def extra_repr(self) -> str:
        names = f"{self._shown} allow_neg_eigval implementation".split()
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def init_cache(self, batch_size: int) -> GatedDeltaNetCache:
        """The cache of `batch_size` sequences that have seen no token, on the layer's device."""
        if not isinstance(batch_size, torch.SymInt):
            check_count("batch_size", batch_size, least=0)
        (conv, recurrent), weight = self._cache_shapes(batch_size), self.conv1d.weight
        return GatedDeltaNetCache(
            torch.zeros(conv, dtype=weight.dtype, device=weight.device),
            torch.zeros(recurrent, dtype=torch.float32, device=weight.device),
        )

    def forward(
        self,
        x: Tensor,
        *,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        parents: Tensor | None = None,
        segment_ids: Tensor | None = None,
        cache: GatedDeltaNetCache | None = None,
        state_indices: Tensor | None = None,
        start_indices: Tensor | None = None,
        snapshot_at: Tensor | None = None,
        snapshot_indices: Tensor | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> tuple[Tensor, GatedDeltaNetCache | None]:
        """Mixes the tokens of `x: [B, T, hidden_size]` along time.

        Args:
            x: The tokens.
            attention_mask: `[B, T]` or `[B, 1, 1, T]`, with 1 for a real token. With a cache, the
                columns of earlier calls may come first. Masked tokens give 0, and are skipped
                wherever they are. Other values than 0 and 1 raise, and so do float zeros alone;
                on a GPU or when compiled, their rows are NaN instead.
            cu_seqlens: Offsets of packed sequences, as for `chunk_gated_delta_rule`.
            parents: They make those sequences a prefix tree, likewise. It goes with no pool.
            segment_ids: `[B, T]`, in place of a mask and offsets, and without a pool. A sequence
                starts wherever the id changes, and 0 is padding. A row's first sequence goes on
                from its cache, and its last gives the next.
            cache: What the sequences have seen so far. It is not written to, unless it is a pool.
            state_indices: With them the cache is a pool, as for the rules. They hold a slot for
                each sequence, or for each of its tokens.
            start_indices: As for the rules.
            snapshot_at: Likewise.
            snapshot_indices: Likewise.
            group: The ranks over which the rows' tokens are spread, as in `torch_bridge.parallel`.
                `cu_seqlens` and the cache are then those of whole rows, and the mask is whole or
                is cut like x. It goes with no pool, no tree and no `segment_ids`.

        Returns:
            The output in x's shape, and the new cache if one was given.
        """
        given = SlotIndices(state_indices, start_indices, snapshot_at, snapshot_indices)
        indices = None if state_indices is None else given
        check = partial(self._check, x, attention_mask, cu_seqlens, segment_ids, cache, given)
        part, padding = None, Padding(offsets=cu_seqlens)  # A step gives 0 for padding by itself.
        if group is None:
            check()
            check_tree_alone(parents, cu_seqlens, state_indices=state_indices)
        else:
            check_uncut(self.batch_invariant, group=group)
            rows = {"attention_mask": attention_mask, "cu_seqlens": cu_seqlens, "cache": cache}
            rows |= {"segment_ids": segment_ids, "state_indices": state_indices, "parents": parents}
            part, padding = spread(self, group, check, x, **rows)
        parts, keys, values = self._parts(), self.head_k_dim, self.head_v_dim
        scale, bound = 1.0 + self.allow_neg_eigval, self.lower_bound
        gates, invariant = (parts.a_log, parts.dt_bias), self.batch_invariant
        mixer = Mixer(keys, values, *gates, self.implementation, scale, bound, invariant)
        adapt = adapter_for(torch, parents, segment_ids, cache)
        is_step = cache is not None and not (part or adapt) and is_decode_step(x.shape[1], indices)
        is_step = is_step and is_plain(self.conv1d, Convolution) and is_plain(parts.norm, GatedNorm)
        sequences = x.shape[0] * sequences_in_row(cu_seqlens)
        is_step = is_step and mixer.can_step(x, sequences, self.conv1d, parts.norm)

        if attention_mask is not None and part is None:
            padding = Padding.of_mask(attention_mask, x)
            if cache is None:
                check_mask_without_cache(attention_mask.shape[-1], x.shape[1])
        elif segment_ids is not None:
            padding = Padding.of_segments(segment_ids, x)
        elif cu_seqlens is not None and not is_step and part is None:
            padding = Padding.of_offsets(cu_seqlens, x)
        if state_indices is not None and not is_step:
            padding = padding.without_rows(state_indices, x)
        conv, recurrent = cache or (None, None)
        memory = Memory(conv, recurrent, padding.offsets, indices)
        run = self._step if is_step else partial(self._run_ops, part=part, adapt=adapt)
        y, conv, recurrent = run(parts, mixer, padding.remove(x), memory)
        (y,) = project_each(y, [parts.out], self.implementation)
        return padding.restore(y), cache and GatedDeltaNetCache(conv, recurrent)

    def _step(self, parts: Parts, mixer: Mixer, x: Tensor, memory: Memory) -> tuple[Tensor, ...]:
        implementation, norm = self.implementation, parts.norm
        *qkv, z, b, a = project_each(x, (*parts.qkv, parts.z, parts.b, parts.a), implementation)
        z = z if parts.z_up is None else project_each(z, [parts.z_up], implementation)[0]
        a = a if parts.a_up is None else project_each(a, [parts.a_up], implementation)[0]
        options = {"cu_seqlens": memory.offsets, "eps": norm.eps, "activation": norm.activation}
        cache: Any = memory.conv, memory.recurrent
        options |= by_name(memory.indices)
        return mixer.step(
            Projected(qkv, z, b, a), self.conv1d.weight, norm.weight, cache, **options
        )

    def _run_ops(
        self,
        parts: Parts,
        mixer: Mixer,
        x: Tensor,
        memory: Memory,
        part: Part | None,
        adapt: Adapter | None,
    ) -> tuple[Tensor, ...]:
        qkv, others = [linear(x) for linear in parts.qkv], mixer.others
        b, a = parts.b(x), through(parts.a, parts.a_up, x)
        if memory.indices and self.implementation and not torch.compiler.is_compiling():
            keys, values, dtype = self.head_k_dim, self.head_v_dim, qkv[0].dtype
            _check_rule(self.implementation, dtype, x.device, keys, values, mixer.has_channel_gates)
        rule = adapt and adapt(ops.chunk_gated_delta_rule)
        if part is not None:
            rule, adapt = partial(mix, part), lambda op: partial(convolve, part, op)
        *qkv, past = self.conv1d(qkv, memory, others, adapt)
        out, state = mixer.rule(mixer.tokens(qkv, b, a), memory, op=rule)
        del qkv, a  # Without gradients, the gate can take their memory.
        out = parts.norm(out, by_head(through(parts.z, parts.z_up, x), self.head_v_dim), others)
        return out.flatten(2), past, state

    def _check(
        self,
        x: Tensor,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        segment_ids: Tensor | None,
        cache: GatedDeltaNetCache | None,
        indices: SlotIndices,
    ) -> None:
        check_segments_alone(
            segment_ids, cu_seqlens, attention_mask=mask, state_indices=indices.state
        )
        check_layer_pool(indices, cache)
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        if x.ndim != 3 or x.shape[2] != self.hidden_size:
            raise ValueError(
                f"x must have shape [B, T, hidden_size={self.hidden_size}], got {list(x.shape)}"
            )
        check_mask_alone(mask, cu_seqlens)
        if cu_seqlens is not None:
            check_offsets(cu_seqlens, x)
        if cache is None:
            return
        if not isinstance(cache, tuple) or len(cache) != 2:
            raise TypeError(f"cache must be a GatedDeltaNetCache, got {type(cache).__name__}")
        conv, recurrent = cache
        check_beside("cache.conv", conv, x)
        check_beside("cache.recurrent", recurrent, x)
        rows = sequences = x.shape[0] * sequences_in_row(cu_seqlens)
        if indices.state is not None:
            self._check_pool(x, cache, indices, sequences)
            rows = conv.shape[0] if conv.ndim else 0
        shapes = self._cache_shapes(rows)
        for name, state, shape in zip(("conv", "recurrent"), cache, shapes, strict=True):
            if state.shape != shape:
                raise ValueError(
                    f"cache.{name} must have shape {list(shape)}, with a row for each "
                    f"{'sequence' if indices.state is None else 'slot'}, got {list(state.shape)}"
                )

    def _check_pool(
        self, x: Tensor, cache: GatedDeltaNetCache, indices: SlotIndices, sequences: int
    ) -> None:
        """Raises what the rule would only once the convolution has written its pool."""
        check_beside(NAMES.state, indices.state, x)
        if indices.state.shape[:1] != (sequences,):
            raise ValueError(
                f"state_indices must have an entry for each of the {sequences} sequences, got "
                f"shape {list(indices.state.shape)}"
            )
        _, recurrent = cache
        if (dtype := recurrent.dtype) not in (torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(f"cache.recurrent must be float32, bfloat16 or float16, got {dtype}")
        if self.batch_invariant and dtype != torch.float32:
            raise TypeError(f"with batch_invariant, cache.recurrent must be float32, got {dtype}")
        if torch.is_grad_enabled() and any(
            y.requires_grad for y in (x, *cache, *self.parameters())
        ):
            raise NotImplementedError(
                "a layer has no gradient with state_indices: call it under torch.no_grad()"
            )

    def _cache_shapes(self, sequences: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        heads, keys, values = self.num_v_heads, self.head_k_dim, self.head_v_dim
        channels = 2 * self.num_k_heads * keys + heads * values
        state = state_shape(keys, values, self._has_channel_gates, self.batch_invariant)
        return (sequences, self.conv_kernel_size - 1, channels), (sequences, heads, *state)


@cached
def _check_rule(
    implementation: Implementation,
    dtype: torch.dtype,
    device: torch.device,
    keys: int,
    values: int,
    has_channel_gates: bool,
) -> None:
    """Raises if a named implementation cannot serve the layer. A call on no tokens tells."""
    k, v = (torch.empty(1, 0, 1, size, dtype=dtype, device=device) for size in (keys, values))
    g = k if has_channel_gates else k[..., 0]
    ops.chunk_gated_delta_rule(k, k, v, g=g, beta=k[..., 0], implementation=implementation)


def through(first: Callable[[Tensor], Tensor], second: nn.Module | None, x: Tensor) -> Tensor:
    return first(x) if second is None else second(first(x))
