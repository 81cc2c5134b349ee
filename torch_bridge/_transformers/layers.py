"""What a patched layer does. Families differ only in their projections."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.accelerate import force_accelerate_hooks

from q7x2_jax._layer import ACTIVATIONS, unless_mosaic
from torch_bridge import _ops as ops
from torch_bridge._masks import own_columns
from torch_bridge._mixer import delta_rule, heads
from torch_bridge._transformers.cache import LayerCache
from torch_bridge._transformers.packing import of_last_sequences, packed_offsets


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
        cu_seq_lens_q: Tensor | None = None,
        seq_idx: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        x, implementation = hidden_states, self._q7x2_implementation
        others = unless_mosaic(implementation)
        offsets = packed_offsets(x, cu_seq_lens_q, seq_idx)
        cache = cache_params if cache is None else cache
        if cache is not None:
            cache = LayerCache(cache, self.layer_idx, self.conv_kernel_size, offsets is not None)
        if attention_mask is not None:
            # As in transformers, padding is a run of zero inputs, over which the state decays.
            mask = own_columns(attention_mask.to(x.device), x)
            x = ops.apply_padding_mask(x, mask, implementation=others)

        qkv, z, b, a = self._project(x)
        q, k, v = self._convolve(qkv, cache, offsets, others)
        del qkv
        scale = 2.0 if getattr(self, "allow_neg_eigval", False) else 1.0
        beta, g = ops.gdn_gates(
            b, a, self.A_log, self.dt_bias, beta_scale=scale, implementation=others
        )
        q, k, v = heads(q, self.head_k_dim), heads(k, self.head_k_dim), heads(v, self.head_v_dim)
        out = _recur((q, k, v, g, beta), cache, offsets, implementation)
        norm, output = self._norm_and_output()
        out = norm(out.flatten(0, 2), z.reshape(-1, self.head_v_dim))
        return output(out.view(z.shape))

    def extra_repr(self: Any) -> str:
        return f"on q7x2, implementation={self._q7x2_implementation!r}"

    def _convolve(
        self: Any,
        qkv: list[Tensor],
        cache: LayerCache | None,
        offsets: Tensor | None,
        implementation: str | None,
    ) -> list[Tensor]:
        weight, bias = self.conv1d.weight.squeeze(1), self.conv1d.bias
        parts = self.key_dim, self.key_dim, self.value_dim
        options = {"cu_seqlens": offsets, "implementation": implementation}
        if len(qkv) == 3 and cache is None:  # Only a cache needs them side by side.
            biases = [None] * 3 if bias is None else bias.split(parts)
            inputs = zip(qkv, weight.split(parts), biases, strict=True)
            return [ops.causal_conv1d(*each, **options)[0] for each in inputs]
        mixed = qkv[0] if len(qkv) == 1 else torch.cat(qkv, dim=2)
        *outputs, last = ops.causal_conv1d_split(
            mixed,
            weight,
            bias,
            parts=parts,
            initial_state=None if cache is None else cache.past_tokens(),
            output_final_state=cache is not None and offsets is not None,
            **options,
        )
        if cache is not None:
            cache.add_tokens(mixed)
            if offsets is not None:
                cache.set_past_tokens(of_last_sequences(last, offsets))
        return outputs


def _recur(
    tokens: tuple[Tensor, ...],
    cache: LayerCache | None,
    offsets: Tensor | None,
    implementation: str | None,
) -> Tensor:
    """The rule's output for q, k, v, g and beta. It brings the cache up to date."""
    options: dict[str, Any] = {"keep_state": cache is not None, "implementation": implementation}
    if cache is None or offsets is not None:
        out, states = delta_rule(*tokens, state=None, offsets=offsets, **options)
        if cache is not None and offsets is not None:
            cache.set_states([of_last_sequences(states, offsets)])
        return out

    (q, k, v, g, beta), state = tokens, cache.state()
    batch, length = v.shape[:2]
    if length == 1 and cache.allows_writing_in_place():
        # As a pool, the state is updated where it lies.
        return ops.recurrent_gated_delta_rule(
            *(q, k, v),
            g=g,
            beta=beta,
            initial_state=state,
            state_indices=torch.arange(batch, dtype=torch.int32, device=v.device),
            normalize_qk=True,
            implementation=unless_mosaic(implementation),
        )[0]

    # Tokens that speculative decoding may take back go one by one, and each leaves its state.
    singles = min(cache.states_to_keep(), length)
    lengths = [1] * singles if 0 < singles == length else [length - singles] + [1] * singles
    outputs, states = [], []
    for piece in zip(*(x.split(lengths, 1) for x in tokens), strict=True) if singles else [tokens]:
        out, state = delta_rule(*piece, state=state, **options)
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
    """Its two projections hold one key head's q, k, v and z, or b and a, after another's."""

    def _project(self: Any, x: Tensor) -> Projected:
        group = self.num_v_heads // self.num_k_heads
        sizes = [self.head_k_dim] * 2 + [group * self.head_v_dim] * 2
        qkvz = self.in_proj_qkvz(x).unflatten(2, (self.num_k_heads, sum(sizes))).split(sizes, 3)
        ba = self.in_proj_ba(x).unflatten(2, (self.num_k_heads, 2 * group)).split(group, 3)
        q, k, v, z, b, a = (part.flatten(2) for part in (*qkvz, *ba))
        return Projected([q, k, v], z, b, a)


class OlmoHybrid(Layer):
    """It has a projection for each of q, k and v, and its own names for the rest."""

    def _project(self: Any, x: Tensor) -> Projected:
        qkv = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        return Projected(qkv, self.g_proj(x), self.b_proj(x), self.a_proj(x))

    def _norm_and_output(self: Any) -> tuple[Any, Any]:
        return self.o_norm, self.o_proj
