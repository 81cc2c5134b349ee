"""The private interfaces of torch that this package uses."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import (
    DataDependentOutputException as DataDependentOutputException,
)
from torch._subclasses.fake_tensor import DynamicOutputShapeException as DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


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
    """Like `is_observed`, but function modes and the profiler count too."""
    return (
        is_observed()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
    )


def has_saving_hooks() -> bool:
    """Whether activation checkpointing or offloading takes what autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of the module, without gradients, would do more than its class's `forward`."""
    every = torch.nn.modules.module
    return "forward" in module.__dict__ or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
    )


def has_own_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook of either pass is registered on this very module."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def without_modes() -> Any:
    """A context in which no dispatch mode sees an op."""
    return torch.utils._python_dispatch._disable_current_modes()


def any_autocast() -> bool:
    return torch._C._is_any_autocast_enabled()


def any_tangent(tensors: Sequence[Tensor]) -> bool:
    in_forward_mode = forward_ad._current_level >= 0
    return in_forward_mode and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def keep_in_order(library: torch.library.Library, name: str) -> None:
    """Tells compilers to neither drop nor reorder an op."""
    library._register_effectful_op(name, EffectType.ORDERED)


def is_composite(op: Any) -> bool:
    """Whether an op is made of others. A dispatch mode sees those only under `inference_mode`."""
    name, key = op.name(), "CompositeImplicitAutograd"
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, key
    )


def run_parts(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def schema_arguments(op: Any) -> Any:
    """An op's parameters, each with its `name` and `alias_info`."""
    return op._schema.arguments


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


def ignoring_overrides(function: Any) -> Callable[..., Any]:
    """Returns a copy of a torch function that does not dispatch to the current function mode.

    A mode is off while it handles a call. Through this it can stay on for the calls inside.
    """
    checks = "has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"
    names = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    copy = types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def assert_on_device(condition: Tensor, message: str) -> None:
    """Asserts on the device. On a GPU it fails at the next sync, and ends the CUDA context."""
    torch._assert_async(condition, message)


def is_being_compiled() -> bool:
    """Whether `torch.compile` is running ops to trace them."""
    return torch._guards.TracingContext.try_get() is not None


def add_to_compile_cache_key(name: str, value: str) -> None:
    """Makes what `torch.compile` stores on disk from now on depend on one more value."""
    from torch._inductor import config  # It takes a while, and only a compiler needs it.

    # A name that is no function's marks nothing as cacheable, but the whole dict is in the key.
    entries = config.unsafe_marked_cacheable_functions
    config.unsafe_marked_cacheable_functions = dict(sorted((entries | {name: value}).items()))


def traced_sizes(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The sizes of the example behind a fake tensor, without a guard. None where data sets one."""
    return tuple(x.node.hint if isinstance(x, torch.SymInt) else x for x in tensor.shape)
