"""What the two linear-attention layers share: all but their parameters."""

import math
from collections.abc import Sequence
from functools import cache as cached
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from q7x2_jax._core.checks import (
    check_count,
    check_mask_without_cache,
    check_segments_alone,
    sequences_in_row,
)
from q7x2_jax._core.layer import is_decode_step, mask_with_offsets_error, unless_mosaic
from q7x2_jax._core.pool_checks import NAMES, SlotIndices, by_name, check_layer_pool
from torch_bridge import _ops as ops
from torch_bridge._masks import Padding, check_beside, check_offsets
from torch_bridge._mixer import Mixer, Projected, convolve_apart, heads, joined, project_each


class GatedDeltaNetCache(NamedTuple):
    """What a layer remembers, with a row for each sequence or slot.

    Attributes:
        conv: `[sequences, W − 1, C]`: the last inputs of the convolution, oldest first. The
            channels are all of q's, of k's and of v's, as the kernel reads them with no copy. The
            Flax layer groups them by key head instead.
        recurrent: `[sequences, Hv, K, V]`, in float32.
    """

    conv: Tensor
    recurrent: Tensor


class Parts(NamedTuple):
    """A layer's modules. z and a each pass through one projection or two."""

    qkv: Sequence[nn.Module]
    z: Sequence[nn.Module]
    b: nn.Module
    a: Sequence[nn.Module]
    norm: Any
    out: nn.Module


class DeltaLayer(nn.Module):
    hidden_size: int
    conv_kernel_size: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int
    conv1d: "Convolution"

    def _parts(self) -> Parts:
        raise NotImplementedError

    def _mixer(self) -> Mixer:
        raise NotImplementedError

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
        segment_ids: Tensor | None = None,
        cache: GatedDeltaNetCache | None = None,
        state_indices: Tensor | None = None,
        start_indices: Tensor | None = None,
        snapshot_at: Tensor | None = None,
        snapshot_indices: Tensor | None = None,
    ) -> tuple[Tensor, GatedDeltaNetCache | None]:
        """Mixes the tokens of `x: [B, T, hidden_size]` along time.

        Args:
            x: The tokens.
            attention_mask: `[B, T]` or `[B, 1, 1, T]`, with 1 for a real token. With a cache, the
                columns of earlier calls may come first. Masked tokens give 0, and are skipped
                wherever they are. Other values than 0 and 1 raise, and so do float zeros alone;
                on a GPU or when compiled, their rows are NaN instead.
            cu_seqlens: Offsets of packed sequences, as for `chunk_gated_delta_rule`.
            segment_ids: `[B, T]`, in place of both and without a cache. A sequence starts wherever
                the id changes, and 0 is padding.
            cache: What the sequences have seen so far. It is not written to, unless it is a pool.
            state_indices: With them the cache is a pool, as for the rules. They hold a slot for
                each sequence, or for each of its tokens.
            start_indices: As for the rules.
            snapshot_at: Likewise.
            snapshot_indices: Likewise.

        Returns:
            The output in x's shape, and the new cache if one was given.
        """
        check_segments_alone(segment_ids, cu_seqlens, attention_mask=attention_mask, cache=cache)
        given = SlotIndices(state_indices, start_indices, snapshot_at, snapshot_indices)
        check_layer_pool(given, cache)
        indices, parts, mixer = (
            None if state_indices is None else given,
            self._parts(),
            self._mixer(),
        )
        self._check(x, attention_mask, cu_seqlens, cache, indices)
        is_step = cache is not None and is_decode_step(x.shape[1], indices)
        is_step = is_step and mixer.can_step(
            x, x.shape[0] * sequences_in_row(cu_seqlens), self.conv1d, parts.norm
        )

        padding = Padding(offsets=cu_seqlens)  # The step's kernel gives 0 for padding by itself.
        if attention_mask is not None:
            padding = Padding.of_mask(attention_mask, x)
            if cache is None:
                check_mask_without_cache(attention_mask.shape[-1], x.shape[1])
        elif segment_ids is not None:
            padding = Padding.of_segments(segment_ids, x)
        elif cu_seqlens is not None and not is_step:
            padding = Padding.of_offsets(cu_seqlens, x)
        if state_indices is not None and not is_step:
            padding = padding.without_rows(state_indices, x)
        run = self._step if is_step else self._run_ops
        y, *states = run(parts, mixer, padding.remove(x), padding.offsets, cache, indices)
        (y,) = project_each(y, [parts.out], mixer.implementation)
        return padding.restore(y), None if cache is None else GatedDeltaNetCache(*states)

    def _step(
        self, parts: Parts, mixer: Mixer, x: Tensor, offsets: Any, cache: Any, indices: Any
    ) -> tuple[Tensor, ...]:
        firsts = *parts.qkv, parts.z[0], parts.b, parts.a[0]
        *qkv, z, b, a = project_each(x, firsts, mixer.implementation)
        if len(parts.z) == 2:
            (z,) = project_each(z, parts.z[1:], mixer.implementation)
        if len(parts.a) == 2:
            (a,) = project_each(a, parts.a[1:], mixer.implementation)
        return mixer.step(
            *(Projected(qkv, z, b, a), self.conv1d.weight, parts.norm.weight, cache),
            cu_seqlens=offsets,
            eps=parts.norm.eps,
            activation=parts.norm.activation,
            **by_name(indices),
        )

    def _run_ops(
        self, parts: Parts, mixer: Mixer, x: Tensor, offsets: Any, cache: Any, indices: Any
    ) -> tuple[Tensor, ...]:
        (past, state), others = cache or (None, None), unless_mosaic(mixer.implementation)
        qkv, b, a = [linear(x) for linear in parts.qkv], parts.b(x), _through(parts.a, x)
        if indices is not None and mixer.implementation and not torch.compiler.is_compiling():
            _check_rule(
                mixer.implementation, qkv[0].dtype, x.device, *mixer[:2], mixer.dt_bias.ndim
            )
        *qkv, past = self.conv1d(qkv, past, offsets, others, indices)
        out, state = mixer.rule(
            *mixer.rule_inputs(qkv, b, a), state, offsets, keep_state=bool(cache), indices=indices
        )
        del qkv, a  # Without gradients, the gate can take their memory.
        out = parts.norm(out, heads(_through(parts.z, x), self.head_v_dim), others)
        return out.flatten(2), past, state

    def _check(self, x: Any, mask: Any, cu_seqlens: Any, cache: Any, indices: Any) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        if x.ndim != 3 or x.shape[2] != self.hidden_size:
            raise ValueError(
                f"x must have shape [B, T, hidden_size={self.hidden_size}], got {list(x.shape)}"
            )
        if cu_seqlens is not None:
            if mask is not None:
                raise mask_with_offsets_error()
            check_offsets(cu_seqlens, x)
        if cache is None:
            return
        if not isinstance(cache, tuple) or len(cache) != 2:
            raise TypeError(f"cache must be a GatedDeltaNetCache, got {type(cache).__name__}")
        for name, state in zip(("cache.conv", "cache.recurrent"), cache, strict=True):
            check_beside(name, state, x)
        rows = sequences = x.shape[0] * sequences_in_row(cu_seqlens)
        if indices is not None:
            self._check_pool(x, cache, indices, sequences)
            rows = cache[0].shape[0] if cache[0].ndim else 0
        for name, state, shape in zip(
            ("conv", "recurrent"), cache, self._cache_shapes(rows), strict=True
        ):
            if state.shape != shape:
                raise ValueError(
                    f"cache.{name} must have shape {list(shape)}, with a row for each "
                    f"{'sequence' if indices is None else 'slot'}, got {list(state.shape)}"
                )

    def _check_pool(self, x: Tensor, cache: Any, indices: SlotIndices, sequences: int) -> None:
        """Raises what the rule would only once the convolution has written its pool."""
        check_beside(NAMES.state, indices.state, x)
        if indices.state.shape[:1] != (sequences,):
            raise ValueError(
                f"state_indices must have an entry for each of the {sequences} sequences, got "
                f"shape {list(indices.state.shape)}"
            )
        if cache[1].dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(
                f"cache.recurrent must be float32, bfloat16 or float16, got {cache[1].dtype}"
            )
        if torch.is_grad_enabled() and any(
            y.requires_grad for y in (x, *cache, *self.parameters())
        ):
            raise NotImplementedError(
                "a layer has no gradient with state_indices: call it under torch.no_grad()"
            )

    def _cache_shapes(self, sequences: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (
            (sequences, self.conv_kernel_size - 1, sum(self.conv1d.parts)),
            (sequences, self.num_v_heads, self.head_k_dim, self.head_v_dim),
        )


@cached
def _check_rule(
    implementation: Any, dtype: torch.dtype, device: torch.device, keys: int, values: int, rank: int
) -> None:
    """Raises if a named implementation cannot serve the layer. A call on no tokens tells."""
    k, v = (torch.empty(1, 0, 1, size, dtype=dtype, device=device) for size in (keys, values))
    g = k if rank == 2 else k[..., 0]
    ops.chunk_gated_delta_rule(k, k, v, g=g, beta=k[..., 0], implementation=implementation)


def _through(linears: Sequence[nn.Module], x: Tensor) -> Tensor:
    for linear in linears:
        x = linear(x)
    return x


@torch.no_grad()
def draw_gates(a_log: Tensor, dt_bias: Tensor, least_rate: float) -> None:
    rate, log_step = (torch.empty_like(x, dtype=torch.float32) for x in (a_log, dt_bias))
    a_log.copy_(rate.uniform_(least_rate, 16).log())
    dt_bias.copy_(log_step.uniform_(math.log(1e-3), math.log(0.1)).exp().expm1().log())


class Convolution(nn.Module):
    """Writes q, k and v as three dense tensors. The weight is that of a depthwise `nn.Conv1d`."""

    def __init__(self, parts: tuple[int, int, int], taps: int, **like: Any) -> None:
        super().__init__()
        self.parts = parts
        self.weight = nn.Parameter(torch.empty(sum(parts), 1, taps, **like))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[2] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(
        self, qkv: list[Tensor], past: Any, offsets: Any, implementation: Any, indices: Any
    ) -> Any:
        """Takes q, k and v as one tensor or as three."""
        weight, options = (
            self.weight.squeeze(1),
            {"cu_seqlens": offsets, "implementation": implementation},
        )
        if len(qkv) == 3 and past is None:
            return *convolve_apart(qkv, weight, None, **options), None
        return ops.causal_conv1d_split(
            joined(qkv),
            weight,
            parts=self.parts,
            initial_state=past,
            output_final_state=past is not None,
            **options | by_name(indices),
        )

    def extra_repr(self) -> str:
        return f"{sum(self.parts)}, kernel_size={self.weight.shape[2]}"


class GatedNorm(nn.Module):
    def __init__(self, size: int, eps: float, activation: str, **like: Any) -> None:
        super().__init__()
        self.eps, self.activation = eps, activation
        self.weight = nn.Parameter(torch.ones(size, **like))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor, implementation: Any) -> Tensor:
        options: dict[str, Any] = {"eps": self.eps, "activation": self.activation}
        return ops.gated_rmsnorm(x, z, self.weight, implementation=implementation, **options)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, activation={self.activation!r}"
