"""What a patched layer does. Families differ only in their projections."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import force_accelerate_hooks

from q7x2_jax._core.configs.linear import ACTIVATIONS
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import FEW_TOKENS, Memory, RuleTokens, unless_mosaic
from q7x2_jax._core.pool_checks import SlotIndices
from q7x2_jax._core.segments import with_row_states
from torch_bridge import _ops as ops
from torch_bridge._mixer import Mixer, Projected, convolve_apart, joined
from torch_bridge._transformers import attached
from torch_bridge._transformers.cache import LayerCache
from torch_bridge._transformers.layout import TokenLayout
from torch_bridge._transformers.ngrams import LayerBatch
from torch_bridge._transformers.packing import KEYWORDS


class Norm:
    """A mixin that replaces the `forward` of one of transformers' `RMSNormGated` classes."""

    def forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        if _is_replaced(self):
            return super().forward(hidden_states, gate)  # type: ignore[misc]
        return ops.gated_rmsnorm(
            hidden_states,
            gate,
            self.weight,
            eps=self.variance_epsilon,
            activation=ACTIVATIONS[self.activation],
            implementation=_others(self),
        )


class Layer:
    """A mixin that replaces the `forward` of one of transformers' linear-attention layers."""

    def _project(self: Any, x: Tensor) -> Projected:
        raise NotImplementedError

    def _norm_and_output(self: Any) -> tuple[Any, Any]:
        return self.norm, self.out_proj

    def _mixer(self: Any) -> Mixer:
        scale = 1.0 + getattr(self, "allow_neg_eigval", False)
        keys, values = self.head_k_dim, self.head_v_dim
        return Mixer(keys, values, self.A_log, self.dt_bias, self._q7x2_implementation, scale)

    @force_accelerate_hooks("conv1d")  # Its weight may be offloaded, and it is seldom called.
    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        *,
        cache_params: Any = None,  # The cache's name in transformers 5.17.
        **given: Any,
    ) -> Tensor:
        if _is_replaced(self):
            raise RuntimeError(
                f"something has replaced {type(self).__name__}.forward since patch_transformers, "
                "and only one of the two can run"
            )
        cache = cache_params if cache is None else cache
        if cache is not None:
            is_packed = any(given.get(x) is not None for x in KEYWORDS)
            taps, resumable = self.conv_kernel_size, self._q7x2_batch_invariant
            cache = LayerCache(cache, self.layer_idx, taps, is_packed, resumable)
            if cache.is_continued:  # As for attention, positions then start no document.
                given.pop("position_ids", None)
        if isinstance(attention_mask, LayerBatch):
            attention_mask = attention_mask.mask
        layout = TokenLayout.of(self, hidden_states, attention_mask, cache is not None, given)
        x = layout.padding.remove(hidden_states)

        projected, mixer, (norm, output) = self._project(x), self._mixer(), self._norm_and_output()
        mixer.batch_invariant = self._q7x2_batch_invariant
        if cache is not None and self._can_step(x, mixer, cache):
            out = self._step(projected, mixer, cache, layout)
        else:
            qkv, z, b, a = projected
            del projected  # Without gradients, each op can take the memory of those before it.
            qkv = self._convolve(qkv, z.shape[2], cache, layout)
            tokens = mixer.tokens(qkv, b, a)
            if layout.starts is not None and not mixer.batch_invariant:
                mixer, tokens = mixer.forgetting(tokens, layout.starts)
            out = _recur(mixer, tokens, cache, layout)
            del qkv, tokens, a
            out = norm(out, z.reshape(out.shape)).view(z.shape)
        return layout.padding.restore(output(out))

    def extra_repr(self: Any) -> str:
        return f"on q7x2, implementation={self._q7x2_implementation!r}"

    def _can_step(self: Any, x: Tensor, mixer: Mixer, cache: LayerCache) -> bool:
        """Whether one kernel serves: for a token, or for drafts that may all be taken back."""
        length, (norm, _) = x.shape[1], self._norm_and_output()
        has_drafts = cache.is_continued and 0 < length <= min(cache.states_to_keep(), FEW_TOKENS)
        return (
            (has_drafts or _is_step(x, cache))
            and type(norm).forward is Norm.forward
            and not _is_replaced(norm)
            and attached.is_plain(self.conv1d)
            and self.conv1d.bias is None
            and mixer.can_step(x, x.shape[0], self.conv1d, norm)
        )

    def _step(
        self: Any, projected: Projected, mixer: Mixer, cache: LayerCache, layout: TokenLayout
    ) -> Tensor:
        (batch, length, _), (norm, _) = projected.b.shape, self._norm_and_output()
        run = partial(
            mixer.step,
            conv=self.conv1d.weight,
            norm=norm.weight,
            cu_seqlens=layout.offsets,
            eps=norm.variance_epsilon,
            activation=ACTIVATIONS[norm.activation],
        )
        rows = torch.arange(batch, dtype=torch.int32, device=projected.b.device)
        if _is_step(projected.b, cache):
            cache.count_token()
            return run(projected, states=cache.pools(), state_indices=rows, channels_first=True)[0]

        # A pool with a slot for each token. One that is padding keeps the state before the call.
        qkv, past, state = joined(projected.qkv), cache.past_tokens(), cache.state()
        pools = [torch.cat([x] * length) for x in (past, state)]  # type: ignore[list-item]
        tokens = torch.arange(length, dtype=torch.int32, device=rows.device)[None]
        tokens = tokens if layout.offsets is None else tokens + layout.offsets[:, :1]
        out, _, states = run(
            projected._replace(qkv=[qkv]),
            states=pools,
            state_indices=tokens * batch + rows[:, None],
            start_indices=(length - 1) * batch + rows,
        )
        cache.add_tokens(qkv, layout, past)
        cache.set_states(list(states.split(batch)))
        return out

    def _convolve(
        self: Any, qkv: list[Tensor], values: int, cache: LayerCache | None, layout: TokenLayout
    ) -> list[Tensor]:
        keys = (sum(x.shape[2] for x in qkv) - values) // 2
        past = None if cache is None else cache.past_tokens()
        if not attached.is_plain(self.conv1d):
            mixed, taps = joined(qkv), self.conv_kernel_size
            if layout.parents is not None:
                past = attached.windows(taps, mixed, layout)
            out = attached.convolve(self.conv1d, taps, mixed, past, layout.conv_offsets)
            if cache is not None:
                cache.add_tokens(mixed, layout, past)
            return list(out.split([keys, keys, values], dim=2))
        weight, bias = self.conv1d.weight.squeeze(1), self.conv1d.bias
        options: dict[str, Any] = {
            "cu_seqlens": layout.conv_offsets,
            "parents": layout.parents,
            "implementation": _others(self),
        }
        if len(qkv) == 3 and cache is None:
            return convolve_apart(qkv, weight, bias, **options)
        mixed = joined(qkv)
        in_place = past is not None and layout.offsets is not None and _is_step(mixed, cache)
        *outputs, last = ops.causal_conv1d_split(
            mixed,
            weight,
            bias,
            parts=(keys, keys, values),
            initial_state=past,
            output_final_state=in_place,
            **options,
        )
        if cache is not None and last is not None:
            cache.set_past_tokens(last)
        elif cache is not None:
            cache.add_tokens(mixed, layout, past)
        return outputs


def _others(module: Any) -> Implementation | None:
    return unless_mosaic(module._q7x2_implementation, module._q7x2_batch_invariant)


def _is_replaced(module: Any) -> bool:
    """Whether transformers' class has been given another `forward` since the patch."""
    return module._q7x2_stock_class.forward is not type(module)._q7x2_stock_forward


def _is_step(tokens: Tensor, cache: LayerCache | None) -> bool:
    return tokens.shape[1] == 1 and cache is not None and cache.allows_writing_in_place()


def _recur(
    mixer: Mixer, tokens: RuleTokens[Tensor], cache: LayerCache | None, layout: TokenLayout
) -> Tensor:
    """The rule's output for the tokens. It brings the cache up to date."""
    offsets, parents, op = layout.offsets, layout.parents, None
    if parents is not None:
        op = partial(ops.chunk_gated_delta_rule, parents=parents)
    elif layout.starts is not None and mixer.batch_invariant:  # A document must start a chunk.
        offsets = layout.conv_offsets
        op = partial(with_row_states, torch, ops.chunk_gated_delta_rule)
    if cache is None:
        return mixer.rule(tokens, Memory(offsets=offsets), op=op)[0]
    (batch, length, *_), state = tokens.q.shape, cache.state()
    if _is_step(tokens.q, cache):  # As a pool, the state is updated where it lies.
        rows = SlotIndices(torch.arange(batch, dtype=torch.int32, device=tokens.q.device))
        return mixer.rule(tokens, Memory(None, state, offsets, rows))[0]

    # Tokens that speculative decoding may take back go one by one, and each leaves its state.
    singles = min(cache.states_to_keep(), length)
    lengths = [1] * singles if 0 < singles == length else [length - singles] + [1] * singles
    outputs, states, first = [], [], 0
    for piece in zip(*(x.split(lengths, 1) for x in tokens), strict=True) if singles else [tokens]:
        size = piece[0].shape[1]
        own = (offsets - first).clamp(0, size) if singles and offsets is not None else offsets
        out, state = mixer.rule(RuleTokens._make(piece), Memory(None, state, own), True, op)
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


class Kimi(OlmoHybrid):
    """Kimi Linear, GLM-5.3-Flash and Ling-3.0, which have a decay for each channel."""

    # The rule's kernels activate the decay, so its module is seldom called.
    forward = force_accelerate_hooks("forget_gate")(Layer.forward)

    def _project(self: Any, x: Tensor) -> Projected:
        qkv, gate = [self.q_proj(x), self.k_proj(x), self.v_proj(x)], self.forget_gate
        z = self.g_proj(x) if hasattr(self, "g_proj") else self.g_b_proj(self.g_a_proj(x))
        if not attached.is_plain(gate):
            a = gate(x).flatten(2)
        else:
            a = gate.f_proj(x) if hasattr(gate, "f_proj") else gate.f_b_proj(gate.f_a_proj(x))
        return Projected(qkv, z, self.b_proj(x), a)

    def _mixer(self: Any) -> Mixer:
        gate, size = self.forget_gate, self.head_dim
        if not attached.is_plain(gate):
            return Mixer(size, size, None, None, self._q7x2_implementation)
        bound = getattr(gate, "safe_gate_lower_bound", None)
        if getattr(gate, "safe_gate", False):
            bound = gate.lower_bound
        a_log, dt_bias = gate.A_log.view(-1), gate.dt_bias.view(-1, size)
        bound = bound and float(bound)
        return Mixer(size, size, a_log, dt_bias, self._q7x2_implementation, lower_bound=bound)
