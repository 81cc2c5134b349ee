"""The ops between a linear-attention layer's projections.

The layers of `nn` and the patched layers of transformers share them, and differ in their caches.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from q7x2_jax._core.layer import is_decode_step, suits_one_kernel, unless_mosaic
from q7x2_jax._core.pool_checks import SlotIndices, by_name
from torch_bridge import _ops as ops
from torch_bridge._core.torch_internals import has_hooks

_PLAIN = Tensor, nn.Parameter


class Projected(NamedTuple):
    """`[B, T, channels]` each. q, k and v come as one tensor or as three."""

    qkv: list[Tensor]
    z: Tensor
    b: Tensor
    a: Tensor


class Mixer(NamedTuple):
    """A layer's sizes and gates. `dt_bias` is `[Hv]`, or `[Hv, K]` for a decay per channel."""

    key_size: int
    value_size: int
    a_log: Tensor
    dt_bias: Tensor
    implementation: Any
    beta_scale: float = 1.0
    lower_bound: float | None = None

    def rule_inputs(
        self,
        qkv: Sequence[Tensor],
        b: Tensor,
        a: Tensor,
        starts: Tensor | None = None,
        is_raw: bool = True,
    ) -> tuple[list[Tensor], dict[str, Any]]:
        """q, k, v, g and beta, and the keywords for raw gates. The state forgets at `starts`.

        With a decay for each channel, `a` is the decay's log itself unless it `is_raw`.
        """
        raw: dict[str, Any] = {}
        if self.dt_bias.ndim == 1:  # One launch serves both.
            beta, g = ops.gdn_gates(
                *(b, a, self.a_log, self.dt_bias),
                beta_scale=self.beta_scale,
                implementation=unless_mosaic(self.implementation),
            )
        else:
            beta, g = self.beta_scale * b.float().sigmoid(), heads(a, self.key_size)
            raw = {"a_log": self.a_log, "dt_bias": self.dt_bias, "lower_bound": self.lower_bound}
            raw = raw if is_raw else {}
        if starts is not None:
            g, raw = self._activate(g) if raw else g, {}
            g = g.masked_fill(starts[(..., *[None] * (g.ndim - 2))], -torch.inf)
        return [*map(heads, qkv, (self.key_size, self.key_size, self.value_size)), g, beta], raw

    def rule(
        self,
        tokens: Sequence[Tensor],
        raw: dict[str, Any],
        state: Tensor | None,
        offsets: Tensor | None,
        *,
        keep_state: bool,
        indices: SlotIndices | None = None,
    ) -> Any:
        """The output and the last state or None, by the form of the rule that suits the call."""
        (q, k, v, g, beta), implementation = tokens, self.implementation
        rule: Any = ops.chunk_gated_delta_rule
        if is_decode_step(v.shape[1], indices):
            rule, implementation = ops.recurrent_gated_delta_rule, unless_mosaic(implementation)
        return rule(
            *(q, k, v),
            g=g,
            beta=beta,
            initial_state=state,
            output_final_state=keep_state,
            cu_seqlens=offsets,
            normalize_qk=True,
            implementation=implementation,
            **raw | by_name(indices),
        )

    def can_step(self, x: Tensor, sequences: int, conv: Any, norm: Any) -> bool:
        """Whether `step` can stand in for the ops. It has no gradient, and calls no module."""
        return (
            wants_kernels(x, self.implementation)
            and suits_one_kernel(sequences * len(self.a_log), self.key_size, self.value_size)
            and type(conv.weight) in _PLAIN
            and not (has_hooks(conv) or has_hooks(norm))
        )

    def step(
        self, projected: Projected, conv: Tensor, norm: Tensor, states: Any, **options: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A few tokens in one kernel, with the weights of the convolution and the norm."""
        qkv, z, b, a = projected
        y, *states = ops.mixer_step(
            *(joined(qkv), heads(z, self.value_size), b),
            a if self.dt_bias.ndim == 1 else heads(a, self.key_size),
            *(conv.squeeze(1), self.a_log, self.dt_bias, norm, *states),
            beta_scale=self.beta_scale,
            lower_bound=self.lower_bound,
            implementation=unless_mosaic(self.implementation),
            **options,
        )
        return y.flatten(2), states[0], states[1]

    def _activate(self, g: Tensor) -> Tensor:
        x, rate = g.float() + self.dt_bias, self.a_log.float().exp()[:, None]
        if self.lower_bound is None:
            return -rate * functional.softplus(x)
        return self.lower_bound * (rate * x).sigmoid()


def wants_kernels(x: Tensor, implementation: Any) -> bool:
    """Whether the ops without a gradient are of use."""
    has_kernels = implementation == "triton" or (implementation != "xla" and not x.is_cpu)
    return has_kernels and type(x) is Tensor and not torch.is_grad_enabled()


def project_each(x: Tensor, linears: Sequence[Any], implementation: Any) -> Sequence[Tensor]:
    """Calls up to six projections. For one token, plain ones share a launch instead."""
    if x.numel() == x.shape[2] and wants_kernels(x, implementation):
        weights = [m.weight for m in linears if type(m) is nn.Linear and m.bias is None]
        is_plain = len(weights) == len(linears) and not any(map(has_hooks, linears))
        if is_plain and all([type(w) in _PLAIN and w.dtype == x.dtype for w in weights]):
            found: Any = ops.row_products(x, *weights, implementation=unless_mosaic(implementation))
            return found[: len(weights)]
    return [linear(x) for linear in linears]


def convolve_apart(
    qkv: Sequence[Tensor], weight: Tensor, bias: Tensor | None, **options: Any
) -> list[Tensor]:
    """For q, k and v that have no cache, which alone needs them side by side."""
    parts = [x.shape[2] for x in qkv]
    biases = [None] * 3 if bias is None else bias.split(parts)
    inputs = zip(qkv, weight.split(parts), biases, strict=True)
    return [ops.causal_conv1d(*each, **options)[0] for each in inputs]


def joined(qkv: list[Tensor]) -> Tensor:
    return qkv[0] if len(qkv) == 1 else torch.cat(qkv, dim=2)


def heads(x: Tensor, size: int) -> Tensor:
    """`[B, T, H·size]` as `[B, T, H, size]`."""
    return x.view(x.shape[0], x.shape[1], x.shape[2] // size, size)
