"""What a patched layer does. Families differ only in their projections."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.accelerate import force_accelerate_hooks

from q7x2_jax._core.layer import ACTIVATIONS, unless_mosaic
from torch_bridge import _ops as ops
from torch_bridge._mixer import delta_rule, rule_inputs
from torch_bridge._transformers.cache import LayerCache
from torch_bridge._transformers.layout import TokenLayout

_PACKING = "cu_seq_lens_q", "cu_seqlens", "seq_idx"


class Projected(NamedTuple):
    """`[B, T, channels]` each. q, k and v come as one tensor or as three."""

    qkv: list[Tensor]
    z: Tensor
    b: Tensor
    a: Tensor


class Norm:
    """A mixin that replaces the `forward` of one of transformers' `RMSNormGated` classes."""

    def forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        return ops.gated_rmsnorm(
            hidden_states,
            gate,
            self.weight,
            eps=self.variance_epsilon,
            activation=ACTIVATIONS[self.activation],
            implementation=unless_mosaic(self._q7x2_implementation),
        )


class Layer:
    """A mixin that replaces the `forward` of one of transformers' `GatedDeltaNet` classes."""

    def _project(self: Any, x: Tensor) -> Projected:
        raise NotImplementedError

    def _norm_and_output(self: Any) -> tuple[Any, Any]:
        return self.norm, self.out_proj

    @force_accelerate_hooks("conv1d")  # Its weight may be offloaded, and it is never called.
    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        *,
        cache_params: Any = None,  # The cache's name in transformers 5.17.
        **given: Any,
    ) -> Tensor:
        if self._q7x2_stock_class.forward is not type(self)._q7x2_stock_forward:
            raise RuntimeError(
                f"something has replaced {type(self).__name__}.forward since patch_transformers, "
                "and only one of the two can run"
            )
        implementation = self._q7x2_implementation
        others = unless_mosaic(implementation)
        cache = cache_params if cache is None else cache
        if cache is not None:
            is_packed = any(given.get(x) is not None for x in _PACKING)
            cache = LayerCache(cache, self.layer_idx, self.conv_kernel_size, is_packed)
            if cache.is_continued:  # As for attention, positions then start no document.
                given.pop("position_ids", None)
        layout = TokenLayout.of(hidden_states, attention_mask, cache is not None, given)
        x = layout.padding.remove(hidden_states)

        qkv, z, b, a = self._project(x)
        qkv = self._convolve(qkv, cache, layout, others)
        tokens = rule_inputs(self, qkv, b, a, implementation, layout.starts)
        out = _recur(tokens, cache, layout.offsets, implementation)
        norm, output = self._norm_and_output()
        out = norm(out, z.reshape(out.shape))
        return layout.padding.restore(output(out.view(z.shape)))

    def extra_repr(self: Any) -> str:
        return f"on q7x2, implementation={self._q7x2_implementation!r}"

    def _convolve(
        self: Any,
        qkv: list[Tensor],
        cache: LayerCache | None,
        layout: TokenLayout,
        implementation: str | None,
    ) -> list[Tensor]:
        weight, bias = self.conv1d.weight.squeeze(1), self.conv1d.bias
        parts = self.key_dim, self.key_dim, self.value_dim
        options: dict[str, Any] = {
            "cu_seqlens": layout.conv_offsets,
            "implementation": implementation,
        }
        if len(qkv) == 3 and cache is None:  # Only a cache needs them side by side.
            biases = [None] * 3 if bias is None else bias.split(parts)
            inputs = zip(qkv, weight.split(parts), biases, strict=True)
            return [ops.causal_conv1d(*each, **options)[0] for each in inputs]
        mixed = qkv[0] if len(qkv) == 1 else torch.cat(qkv, dim=2)
        past = None if cache is None else cache.past_tokens()
        in_place = past is not None and layout.offsets is not None and _is_step(mixed, cache)
        *outputs, last = ops.causal_conv1d_split(
            mixed,
            weight,
            bias,
            parts=parts,
            initial_state=past,
            output_final_state=in_place,
            **options,
        )
        if cache is not None and last is not None:
            cache.set_past_tokens(last)
        elif cache is not None:
            # transformers overwrites the past in place.
            past = None if past is None or layout.offsets is None else past.clone()
            cache.add_tokens(mixed, layout, past)
        return outputs


def _is_step(tokens: Tensor, cache: LayerCache | None) -> bool:
    return tokens.shape[1] == 1 and cache is not None and cache.allows_writing_in_place()


def _recur(
    tokens: tuple[Tensor, ...],
    cache: LayerCache | None,
    offsets: Tensor | None,
    implementation: str | None,
) -> Tensor:
    """The rule's output for q, k, v, g and beta. It brings the cache up to date."""
    options: dict[str, Any] = {"keep_state": cache is not None, "implementation": implementation}
    if cache is None:
        return delta_rule(*tokens, state=None, offsets=offsets, **options)[0]

    (q, k, v, g, beta), state = tokens, cache.state()
    batch, length = v.shape[:2]
    if _is_step(v, cache):
        # As a pool, the state is updated where it lies.
        return ops.recurrent_gated_delta_rule(
            *(q, k, v),
            g=g,
            beta=beta,
            initial_state=state,
            state_indices=torch.arange(batch, dtype=torch.int32, device=v.device),
            cu_seqlens=offsets,
            normalize_qk=True,
            implementation=unless_mosaic(implementation),
        )[0]

    # Tokens that speculative decoding may take back go one by one, and each leaves its state.
    singles = min(cache.states_to_keep(), length)
    lengths = [1] * singles if 0 < singles == length else [length - singles] + [1] * singles
    outputs, states, first = [], [], 0
    for piece in zip(*(x.split(lengths, 1) for x in tokens), strict=True) if singles else [tokens]:
        size = piece[0].shape[1]
        own = (offsets - first).clamp(0, size) if singles and offsets is not None else offsets
        out, state = delta_rule(*piece, state=state, offsets=own, **options)
        first += size
        outputs.append(out)
        states.append(state)
    cache.set_states(states)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


class Qwen(Layer):
    """Qwen3.5 and Qwen4."""

    def _project(self: Any, x: Tensor) -> Projected:
        return Projected(
            [self.in_proj_qkv(x)], self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)
        )


class Qwen3Next(Layer):
    """Qwen3-Next, whose two projections interleave q, k, v and z, and b and a, by key head."""

    def _project(self: Any, x: Tensor) -> Projected:
        group = self.num_v_heads // self.num_k_heads
        sizes = [self.head_k_dim] * 2 + [group * self.head_v_dim] * 2
        qkvz = self.in_proj_qkvz(x).unflatten(2, (self.num_k_heads, sum(sizes))).split(sizes, 3)
        ba = self.in_proj_ba(x).unflatten(2, (self.num_k_heads, 2 * group)).split(group, 3)
        q, k, v, z, b, a = (part.flatten(2) for part in (*qkvz, *ba))
        return Projected([q, k, v], z, b, a)


class OlmoHybrid(Layer):
    """OLMo-Hybrid, which has separate projections for q, k and v, and names of its own."""

    def _project(self: Any, x: Tensor) -> Projected:
        qkv = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        return Projected(qkv, self.g_proj(x), self.b_proj(x), self.a_proj(x))

    def _norm_and_output(self: Any) -> tuple[Any, Any]:
        return self.o_norm, self.o_proj
