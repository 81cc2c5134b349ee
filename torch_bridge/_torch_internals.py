"""The private interfaces of torch that this package uses."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def raw_stream(device_index: int) -> int:
    """The current stream's handle, at a tenth of the cost of `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def is_observed() -> bool:
    """Whether a mode, a transform or a tracer wants to see the ops that run."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_watched() -> bool:
    """Whether anything at all, a function mode and the profiler too, wants to see a public op."""
    return (
        is_observed()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
    )


def any_autocast() -> bool:
    return torch._C._is_any_autocast_enabled()


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def unregister(library: torch.library.Library) -> None:
    library._destroy()
