"""The Gated DeltaNet layer."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from q7x2_jax._core.checks import check_count, check_segments_alone, sequences_in_row
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import check_options, mask_with_offsets_error, unless_mosaic
from torch_bridge import _ops as ops
from torch_bridge._masks import Padding
from torch_bridge._mixer import delta_rule, heads, rule_inputs


class GatedDeltaNetCache(NamedTuple):
    """What a layer remembers, with a row for each sequence.

    Attributes:
        conv: `[sequences, W − 1, C]`: the last inputs of the convolution, oldest first. The
            channels are all of q's, of k's and of v's, as the kernel reads them with no copy. The
            Flax layer groups them by key head instead.
        recurrent: `[sequences, Hv, K, V]`, in float32.
    """

    conv: Tensor
    recurrent: Tensor


class GatedDeltaNet(nn.Module):
    """The linear-attention layer of Qwen3.5, with the parameters of `Qwen3_5GatedDeltaNet`.

    Args:
        hidden_size: The channels of a token.
        num_k_heads: The heads of q and k.
        num_v_heads: The heads of v: a multiple of `num_k_heads`.
        head_k_dim: The channels of a head of q or k.
        head_v_dim: The channels of a head of v.
        conv_kernel_size: The taps of the convolution, from 2 to 8.
        eps: The output norm's epsilon, above 0.
        gate_activation: The activation of the output gate.
        allow_neg_eigval: Whether to double beta, so that a write can flip the state's sign.
        implementation: For every op that has such a kernel; the others take None.
        device: The parameters' device.
        dtype: The parameters' dtype.

    Example:
        >>> import torch, torch_bridge
        >>> layer = torch_bridge.nn.GatedDeltaNet(
        ...     32, num_k_heads=2, num_v_heads=4, head_k_dim=16, head_v_dim=8
        ... )
        >>> y, cache = layer(torch.ones(2, 1, 32), cache=layer.init_cache(2))
        >>> y.shape, cache.recurrent.shape
        (torch.Size([2, 1, 32]), torch.Size([2, 4, 16, 8]))
    """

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
        implementation: Implementation | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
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
        self.hidden_size, self.conv_kernel_size = hidden_size, conv_kernel_size
        self.num_k_heads, self.num_v_heads = num_k_heads, num_v_heads
        self.head_k_dim, self.head_v_dim = head_k_dim, head_v_dim
        self.allow_neg_eigval, self.implementation = allow_neg_eigval, implementation

        like: dict[str, Any] = {"device": device, "dtype": dtype}
        keys, values = num_k_heads * head_k_dim, num_v_heads * head_v_dim
        self.in_proj_qkv = nn.Linear(hidden_size, 2 * keys + values, bias=False, **like)
        self.in_proj_z = nn.Linear(hidden_size, values, bias=False, **like)
        self.in_proj_b = nn.Linear(hidden_size, num_v_heads, bias=False, **like)
        self.in_proj_a = nn.Linear(hidden_size, num_v_heads, bias=False, **like)
        self.conv1d = _Convolution((keys, keys, values), conv_kernel_size, **like)
        self.A_log = nn.Parameter(torch.empty(num_v_heads, **like))
        self.dt_bias = nn.Parameter(torch.empty(num_v_heads, **like))
        self.norm = _GatedNorm(head_v_dim, float(eps), gate_activation, **like)
        self.out_proj = nn.Linear(values, hidden_size, bias=False, **like)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws `A_log` and `dt_bias` anew. Each submodule resets its own parameters."""
        rate, log_step = (torch.empty_like(self.A_log, dtype=torch.float32) for _ in range(2))
        self.A_log.copy_(rate.uniform_(0.01, 16).log())
        self.dt_bias.copy_(log_step.uniform_(math.log(1e-3), math.log(0.1)).exp().expm1().log())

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
    ) -> tuple[Tensor, GatedDeltaNetCache | None]:
        """Mixes the tokens of `x: [B, T, hidden_size]` along time.

        Args:
            x: The tokens.
            attention_mask: `[B, S]` or `[B, 1, 1, S]`, with 1 for a real token; the last T columns
                count. Masked tokens give 0, and are skipped wherever they are. Other values than
                0 and 1 raise; on a GPU or when compiled, their rows are NaN instead.
            cu_seqlens: Offsets of packed sequences, as for `chunk_gated_delta_rule`.
            segment_ids: `[B, T]`, in place of both and without a cache. A sequence starts wherever
                the id changes, and 0 is padding.
            cache: What the sequences have seen so far. It is not written to.

        Returns:
            The output in x's shape, and the new cache if one was given.
        """
        check_segments_alone(segment_ids, cu_seqlens, attention_mask=attention_mask, cache=cache)
        padding = self._padding(x, attention_mask, cu_seqlens, segment_ids)
        x, offsets = padding.remove(x), padding.offsets
        past = state = None
        if cache is not None:
            past, state = self._checked(cache, x, offsets)
        others = unless_mosaic(self.implementation)
        *qkv, past = self.conv1d(self.in_proj_qkv(x), past, offsets, others)
        out, state = delta_rule(
            *rule_inputs(self, qkv, self.in_proj_b(x), self.in_proj_a(x), self.implementation),
            state=state,
            keep_state=cache is not None,
            offsets=offsets,
            implementation=self.implementation,
        )
        del qkv  # Without gradients, the gate can take their memory.
        out = self.norm(out, heads(self.in_proj_z(x), self.head_v_dim), others)
        y = padding.restore(self.out_proj(out.flatten(2)))
        return y, None if cache is None else GatedDeltaNetCache(past, state)

    def extra_repr(self) -> str:
        names = "num_k_heads num_v_heads head_k_dim head_v_dim allow_neg_eigval implementation"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names.split())

    def _padding(
        self, x: Tensor, attention_mask: Any, cu_seqlens: Any, segment_ids: Any
    ) -> Padding:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        if x.ndim != 3 or x.shape[2] != self.hidden_size:
            raise ValueError(
                f"x must have shape [B, T, hidden_size={self.hidden_size}], got {list(x.shape)}"
            )
        if attention_mask is not None and cu_seqlens is not None:
            raise mask_with_offsets_error()
        if attention_mask is not None:
            return Padding.of_mask(attention_mask, x)
        if segment_ids is not None:
            return Padding.of_segments(segment_ids, x)
        return Padding() if cu_seqlens is None else Padding.of_offsets(cu_seqlens, x)

    def _checked(self, cache: Any, x: Tensor, offsets: Tensor | None) -> Any:
        if not isinstance(cache, tuple) or len(cache) != 2:
            raise TypeError(f"cache must be a GatedDeltaNetCache, got {type(cache).__name__}")
        sequences = x.shape[0] * sequences_in_row(offsets)
        shapes = self._cache_shapes(sequences)
        for name, state, shape in zip(("conv", "recurrent"), cache, shapes, strict=True):
            if not isinstance(state, Tensor):
                raise TypeError(f"cache.{name} must be a tensor, got {type(state).__name__}")
            if state.shape != shape:
                raise ValueError(
                    f"cache.{name} must have shape {list(shape)}, with a row for each sequence, "
                    f"got {list(state.shape)}"
                )
        return cache

    def _cache_shapes(self, sequences: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (
            (sequences, self.conv_kernel_size - 1, sum(self.conv1d.parts)),
            (sequences, self.num_v_heads, self.head_k_dim, self.head_v_dim),
        )


class _Convolution(nn.Module):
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
        self, x: Tensor, past: Tensor | None, offsets: Tensor | None, implementation: Any
    ) -> Any:
        return ops.causal_conv1d_split(
            x,
            self.weight.squeeze(1),
            parts=self.parts,
            initial_state=past,
            output_final_state=past is not None,
            cu_seqlens=offsets,
            implementation=implementation,
        )

    def extra_repr(self) -> str:
        return f"{sum(self.parts)}, kernel_size={self.weight.shape[2]}"


class _GatedNorm(nn.Module):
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
