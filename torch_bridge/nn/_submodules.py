"""The submodules whose weights the layers' kernels read, and when those must be called instead."""

import math
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn

from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.layer import Adapter, Memory
from q7x2_jax._core.pool_checks import by_name
from torch_bridge import _ops as ops
from torch_bridge._core.torch_internals import has_own_hooks
from torch_bridge._mixer import convolve_apart, joined


class Like(TypedDict):
    device: torch.device | str | int | None
    dtype: torch.dtype | None


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling the module would run `kind`'s `forward`, and no adapter, wrapper or hook."""
    is_replaced = type(module).forward is not kind.forward or "forward" in module.__dict__
    return not (is_replaced or has_own_hooks(module))


@torch.no_grad()
def draw_gates(a_log: Tensor, dt_bias: Tensor, least_rate: float) -> None:
    rate, log_step = (torch.empty_like(x, dtype=torch.float32) for x in (a_log, dt_bias))
    a_log.copy_(rate.uniform_(least_rate, 16).log())
    dt_bias.copy_(log_step.uniform_(math.log(1e-3), math.log(0.1)).exp().expm1().log())


class Convolution(nn.Module):
    """Writes q, k and v as three dense tensors. The weight is that of a depthwise `nn.Conv1d`."""

    def __init__(self, parts: tuple[int, int, int], taps: int, **like: Unpack[Like]) -> None:
        super().__init__()
        self.parts = parts
        self.weight = nn.Parameter(torch.empty(sum(parts), 1, taps, **like))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[2] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(
        self,
        qkv: list[Tensor],
        memory: Memory,
        implementation: Implementation | None,
        adapt: Adapter | None = None,
    ) -> tuple[Tensor | None, ...]:
        """Takes q, k and v as one tensor or as three."""
        weight, past = self.weight.squeeze(1), memory.conv
        options: dict[str, Any] = {"cu_seqlens": memory.offsets, "implementation": implementation}
        if len(qkv) == 3 and past is None and adapt is None:
            return *convolve_apart(qkv, weight, None, **options), None
        op: Any = ops.causal_conv1d_split
        return (op if adapt is None else adapt(op))(
            joined(qkv),
            weight,
            parts=self.parts,
            initial_state=past,
            output_final_state=past is not None,
            **options | by_name(memory.indices),
        )

    def extra_repr(self) -> str:
        return f"{sum(self.parts)}, kernel_size={self.weight.shape[2]}"


class GatedNorm(nn.Module):
    def __init__(self, size: int, eps: float, activation: str, **like: Unpack[Like]) -> None:
        super().__init__()
        self.eps, self.activation = eps, activation
        self.weight = nn.Parameter(torch.ones(size, **like))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor, implementation: Implementation | None) -> Tensor:
        options: dict[str, Any] = {"eps": self.eps, "activation": self.activation}
        return ops.gated_rmsnorm(x, z, self.weight, implementation=implementation, **options)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, activation={self.activation!r}"
