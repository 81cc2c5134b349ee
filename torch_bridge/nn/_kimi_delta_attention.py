"""The Kimi delta attention layer."""

from functools import partial
from typing import Literal, Unpack

import torch
from torch import nn

from q7x2_jax._core.configs.channel_weights import standardize
from q7x2_jax._core.configs.stack import LayerOptions
from q7x2_jax._core.dispatch import Implementation
from torch_bridge._mixer import log_decay
from torch_bridge.nn._delta_layer import DeltaLayer, Parts, through
from torch_bridge.nn._submodules import Convolution, GatedNorm, Like, draw_gates, is_plain


class KimiDeltaAttention(DeltaLayer):
    """The linear-attention layer of Kimi Linear, Kimi K3, GLM-5.3-Flash and Ling-3.0.

    Its state decays at a rate for each key channel. The other options, the methods, the call and
    the cache are those of `GatedDeltaNet`. The parameters are those of `KimiLinearDeltaAttention`,
    and it loads a layer of any of these models, from a `state_dict` or a checkpoint.

    Args:
        hidden_size: The width of the input and the output.
        num_heads: The number of heads of q, k and v.
        head_dim: Their size.
        low_rank: Whether the decay and the output gate pass through `head_dim` channels.
        full_rank_gate: Whether the output gate is one projection all the same, as in Kimi K3.
        lower_bound: A negative bound on the log of a token's decay, as for the rules, or None.

    Example:
        >>> import torch, torch_bridge
        >>> layer = torch_bridge.nn.KimiDeltaAttention(32, num_heads=2, head_dim=8)
        >>> y, cache = layer(torch.ones(3, 1, 32), cache=layer.init_cache(3))
        >>> y.shape, cache.recurrent.shape
        (torch.Size([3, 1, 32]), torch.Size([3, 2, 8, 8]))
    """

    _shown = "num_heads head_dim low_rank full_rank_gate lower_bound"
    _has_channel_gates = True

    def __init__(
        self,
        hidden_size: int,
        *,
        num_heads: int,
        head_dim: int,
        conv_kernel_size: int = 4,
        eps: float = 1e-5,
        low_rank: bool = True,
        full_rank_gate: bool = False,
        lower_bound: float | None = None,
        gate_activation: Literal["silu", "sigmoid"] = "sigmoid",
        allow_neg_eigval: bool = False,
        implementation: Implementation | None = None,
        batch_invariant: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        options = LayerOptions(eps, gate_activation, allow_neg_eigval, lower_bound)
        self._set_options(hidden_size, conv_kernel_size, options, implementation, batch_invariant)
        self._set_channel_heads(num_heads, head_dim, low_rank, full_rank_gate)

        like = Like(device=device, dtype=dtype)
        width, rank = num_heads * head_dim, head_dim if low_rank else None
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(hidden_size, width, bias=False, **like) for _ in "qkv"
        )
        self.conv1d = Convolution((width, width, width), conv_kernel_size, **like)
        self.forget_gate = _ForgetGate(hidden_size, num_heads, head_dim, rank, **like)
        self.b_proj = nn.Linear(hidden_size, num_heads, bias=False, **like)
        gate_rank = None if full_rank_gate else rank
        self._gate_names = _add_projections(self, "g", hidden_size, gate_rank, width, **like)
        self.o_norm = GatedNorm(head_dim, float(eps), gate_activation, **like)
        self.o_proj = nn.Linear(width, hidden_size, bias=False, **like)
        self.register_load_state_dict_pre_hook(_standardize)

    def reset_parameters(self) -> None:
        """Draws `A_log` and `dt_bias` anew. Each submodule resets its own parameters."""
        self.forget_gate.reset_parameters()

    def _parts(self) -> Parts:
        gate, qkv = self.forget_gate, (self.q_proj, self.k_proj, self.v_proj)
        z, z_up = _projections(self, self._gate_names)
        if not is_plain(gate, _ForgetGate):
            decay = partial(gate, lower_bound=self.lower_bound)
            return Parts(qkv, z, self.b_proj, decay, None, None, self.o_norm, self.o_proj, z_up)
        a, a_up = _projections(gate, gate.names)
        a_log, dt_bias = gate.A_log.view(-1), gate.dt_bias.view(-1, self.head_dim)
        return Parts(qkv, z, self.b_proj, a, a_log, dt_bias, self.o_norm, self.o_proj, z_up, a_up)


class _ForgetGate(nn.Module):
    """The decay. While nothing is attached to this module, the rule's kernels activate it."""

    def __init__(
        self, hidden: int, heads: int, size: int, rank: int | None, **like: Unpack[Like]
    ) -> None:
        super().__init__()
        self.names = _add_projections(self, "f", hidden, rank, heads * size, **like)
        self.dt_bias = nn.Parameter(torch.empty(heads * size, **like))
        self.A_log = nn.Parameter(torch.empty(1, 1, heads, 1, **like))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        draw_gates(self.A_log, self.dt_bias, 1.0)

    def forward(self, x: torch.Tensor, lower_bound: float | None) -> torch.Tensor:
        """The decay's log as `[B, T, H, K]`, like transformers' module of this name."""
        first, second = _projections(self, self.names)
        x = through(first, second, x)
        dt_bias = self.dt_bias.view(self.A_log.numel(), -1)
        return log_decay(x.unflatten(2, dt_bias.shape), self.A_log.view(-1), dt_bias, lower_bound)


def _standardize(
    layer: KimiDeltaAttention, weights: dict[str, torch.Tensor], prefix: str, *_: object
) -> None:
    standardize(weights, prefix, layer.num_heads, layer.head_dim, torch.cat)
    if getattr(weights.get(name := f"{prefix}forget_gate.A_log"), "ndim", None) == 1:
        weights[name] = weights[name][None, None, :, None]


def _add_projections(
    module: nn.Module, stem: str, inputs: int, rank: int | None, outputs: int, **like: Unpack[Like]
) -> tuple[str, str]:
    """Adds one projection, or two that pass through `rank` channels. A missing one is named ""."""
    first, second = (f"{stem}_a_proj", f"{stem}_b_proj") if rank else (f"{stem}_proj", "")
    module.add_module(first, nn.Linear(inputs, rank or outputs, bias=False, **like))
    if rank:
        module.add_module(second, nn.Linear(rank, outputs, bias=False, **like))
    return first, second


def _projections(module: nn.Module, names: tuple[str, str]) -> tuple[nn.Module, nn.Module | None]:
    first, second = names
    return getattr(module, first), getattr(module, second) if second else None
