"""The Gated DeltaNet layer."""

from typing import Literal

import torch
from torch import nn

from q7x2_jax._core.configs.stack import LayerOptions
from q7x2_jax._core.dispatch import Implementation
from torch_bridge.nn._delta_layer import DeltaLayer, Parts
from torch_bridge.nn._submodules import Convolution, GatedNorm, Like, draw_gates


class GatedDeltaNet(DeltaLayer):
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
        batch_invariant: Whether a token gets the same bits between the projections in any batch,
            and however its sequence is split into calls. The cache's states are then resumable.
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

    _shown = "num_k_heads num_v_heads head_k_dim head_v_dim"
    _has_channel_gates = False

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
        batch_invariant: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        options = LayerOptions(eps, gate_activation, allow_neg_eigval)
        self._set_options(hidden_size, conv_kernel_size, options, implementation, batch_invariant)
        self._set_heads(num_k_heads, num_v_heads, head_k_dim, head_v_dim)

        like = Like(device=device, dtype=dtype)
        keys, values = num_k_heads * head_k_dim, num_v_heads * head_v_dim
        self.in_proj_qkv = nn.Linear(hidden_size, 2 * keys + values, bias=False, **like)
        self.in_proj_z = nn.Linear(hidden_size, values, bias=False, **like)
        self.in_proj_b = nn.Linear(hidden_size, num_v_heads, bias=False, **like)
        self.in_proj_a = nn.Linear(hidden_size, num_v_heads, bias=False, **like)
        self.conv1d = Convolution((keys, keys, values), conv_kernel_size, **like)
        self.A_log = nn.Parameter(torch.empty(num_v_heads, **like))
        self.dt_bias = nn.Parameter(torch.empty(num_v_heads, **like))
        self.norm = GatedNorm(head_v_dim, float(eps), gate_activation, **like)
        self.out_proj = nn.Linear(values, hidden_size, bias=False, **like)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws `A_log` and `dt_bias` anew. Each submodule resets its own parameters."""
        draw_gates(self.A_log, self.dt_bias, 0.01)

    def _parts(self) -> Parts:
        qkv, z, b, a = [self.in_proj_qkv], self.in_proj_z, self.in_proj_b, self.in_proj_a
        return Parts(qkv, z, b, a, self.A_log, self.dt_bias, self.norm, self.out_proj)
