"""The ops between a linear-attention layer's projections.

The layers of `nn` and the patched layers of transformers share them, and differ in their caches.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from q7x2_jax._core import layer
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import Ops, RuleTokens, by_head, suits_one_kernel, unless_mosaic
from torch_bridge import _ops as ops
from torch_bridge._core.torch_internals import has_hooks

Cache = Sequence[Tensor]
"""The convolution's state and the rule's."""

_PLAIN = Tensor, nn.Parameter


class Projected(NamedTuple):
    """`[B, T, channels]` each. q, k and v come as one tensor or as three."""

    qkv: list[Tensor]
    z: Tensor
    b: Tensor
    a: Tensor


class Mixer(layer.Mixer[Tensor]):
    OPS = Ops(ops.gdn_gates, ops.chunk_gated_delta_rule, ops.recurrent_gated_delta_rule)

    def float_sigmoid(self, x: Tensor) -> Tensor:
        return x.float().sigmoid()

    def forgetting(
        self, tokens: RuleTokens[Tensor], starts: Tensor
    ) -> tuple["Mixer", RuleTokens[Tensor]]:
        """The mixer and the tokens with which the state is forgotten at the `[B, T]` `starts`."""
        mixer, g = self, tokens.g
        if self.has_channel_gates and self.a_log is not None and self.dt_bias is not None:
            g = log_decay(g, self.a_log, self.dt_bias, self.lower_bound)
            mixer = Mixer(self.key_size, self.value_size, None, None, self.implementation)
        g = g.masked_fill(starts[(..., *[None] * (g.ndim - 2))], -torch.inf)
        return mixer, tokens._replace(g=g)

    def can_step(self, x: Tensor, sequences: int, conv: nn.Module, norm: nn.Module) -> bool:
        """Whether `step` can stand in for the ops. It has no gradient, and calls no module."""
        return (
            wants_kernels(x, self.implementation)
            and self.a_log is not None
            and not self.batch_invariant
            and suits_one_kernel(sequences * len(self.a_log), self.key_size, self.value_size)
            and type(conv.weight) in _PLAIN
            and not (has_hooks(conv) or has_hooks(norm))
        )

    def step(
        self, projected: Projected, conv: Tensor, norm: Tensor, states: Cache, **options: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A few tokens in one kernel, with the weights of the convolution and the norm."""
        (past, state), b, a = states, projected.b, projected.a
        assert self.a_log is not None and self.dt_bias is not None
        qkv, z = joined(projected.qkv), by_head(projected.z, self.value_size)
        g = by_head(a, self.key_size) if self.has_channel_gates else a
        options.update(beta_scale=self.beta_scale, lower_bound=self.lower_bound)
        options["implementation"] = unless_mosaic(self.implementation)
        y, past, state = ops.mixer_step(
            qkv, z, b, g, conv.squeeze(1), self.a_log, self.dt_bias, norm, past, state, **options
        )
        return y.flatten(2), past, state


def log_decay(
    g: Tensor, a_log: Tensor, dt_bias: Tensor | None, lower_bound: float | None
) -> Tensor:
    """Activates `[B, T, H]` or `[B, T, H, K]` raw gates as the rule's kernels would."""
    x = g.float() if dt_bias is None else g.float() + dt_bias
    rate = a_log.float().exp().view(-1, *[1] * (g.ndim - 3))
    return lower_bound * (rate * x).sigmoid() if lower_bound else -rate * functional.softplus(x)


def wants_kernels(x: Tensor, implementation: Implementation | None) -> bool:
    """Whether the ops without a gradient are of use."""
    has_kernels = implementation == "triton" or (implementation != "xla" and not x.is_cpu)
    return has_kernels and type(x) is Tensor and not torch.is_grad_enabled()


def project_each(
    x: Tensor, linears: Sequence[Any], implementation: Implementation | None
) -> Sequence[Tensor]:
    """Calls up to six projections. For one token, plain ones share a launch instead."""
    if x.numel() == x.shape[2] and wants_kernels(x, implementation):
        weights: list[Any] = [m.weight for m in linears if type(m) is nn.Linear and m.bias is None]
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
    return [ops.causal_conv1d(x, taps, own, **options)[0] for x, taps, own in inputs]


def joined(qkv: list[Tensor]) -> Tensor:
    return qkv[0] if len(qkv) == 1 else torch.cat(qkv, dim=2)
