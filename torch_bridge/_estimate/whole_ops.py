"""Records as one event what the dispatcher shows only in parts: attention, and TensorCast's ops."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from q7x2_jax._core.cost import work as _work
from q7x2_jax._core.cost.program import Task
from torch_bridge import _tensorcast
from torch_bridge._core import torch_internals as internals
from torch_bridge._estimate.aten import matmul_unit, touched
from torch_bridge._estimate.recorder import Recorder
from torch_bridge._watching import tensors_in

# Attention may be called inside these: a checkpoint runs its forward pass during the backward one.
_CONTAINERS = (
    Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
    functional.multi_head_attention_forward,
)


class WholeOps(TorchFunctionMode):
    """Catches those calls before the dispatcher takes them apart."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.results: dict[Any, Tensor] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _CONTAINERS:
            with self:
                return internals.ignoring_overrides(function)(*args, **kwargs)
        if function is functional.scaled_dot_product_attention:
            return self.attention(*args, **kwargs)
        if function is functional.rms_norm or function is torch.rms_norm:
            return self.rms_norm(*args, **kwargs)
        name = getattr(function, "__name__", "").partition(".")[0]
        if name.startswith("linear_attn_") and hasattr(_tensorcast, name):
            return self.tensorcast_op(name, function, args, kwargs)
        return function(*args, **kwargs)

    def result_like(self, function: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Has torch check a call and shape its result, once for all the layers that are alike."""
        kinds = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in args]
        key = function, *kinds, *kwargs.items(), internals.any_autocast()
        if key not in self.results:
            with self.recorder.aside(), torch.no_grad():
                self.results[key] = function(*args, **kwargs)
        return self.results[key]

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        given = query, key, value, attn_mask, dropout_p, is_causal
        like = self.result_like(functional.scaled_dot_product_attention, *given, **options)

        def work(moved: int, backward: bool) -> _work.Work:
            shape, window = (*like.shape[:-1], query.shape[-1]), (None, 0 if is_causal else None)
            sizes = shape, key.shape[-2], value.shape[-1], moved, matmul_unit(like)
            return _work.attention(*sizes, window=window, backward=backward)

        # A fused kernel's result is laid out as the query is, which spares its caller a copy.
        out = torch.empty_like(query if query.shape == like.shape else like, dtype=like.dtype)
        tensors = tensors_in((query, key, value, attn_mask))
        return _OneKernel.apply(self.recorder, "attention", work, [out], *tensors)

    def rms_norm(
        self, input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: Any = None
    ) -> Tensor:
        like = self.result_like(torch.rms_norm, input, tuple(normalized_shape), weight, eps)
        out = torch.empty_like(like)

        def work(moved: int, backward: bool) -> _work.Work:
            return _work.elementwise(4 * out.numel(), moved - backward * touched(out))

        tensors = tensors_in((input, weight))
        return _OneKernel.apply(self.recorder, "rms_norm", work, [out], *tensors)

    def tensorcast_op(self, name: str, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Charges the built-in op behind it and its passes over the state, but no transposes."""
        with self.recorder.aside() as nodes:
            results = function(*args, **kwargs)
        works = [x.work for x in nodes if isinstance(x, Task) and x.work]
        work = next(x for x in works if x.kind != "elementwise")
        given = inspect.signature(getattr(_tensorcast, name)).bind(*args, **kwargs).arguments
        if "state_read_passes" in given:
            batch, _, heads, size = given["value"].shape
            state = 4 * batch * heads * given["key"].shape[3] * size
            passes = given["state_read_passes"] + given["state_write_passes"]
            work = work._replace(bytes=work.bytes + passes * state)
        outputs = tensors_in((results, given.get("state")))
        self.recorder.add(name, work, tensors_in(given), outputs)
        return results


class _OneKernel(torch.autograd.Function):
    """An op with one event in each direction. Its result comes in a list, hidden from autograd."""

    @staticmethod
    def forward(
        ctx: Any, recorder: Recorder, name: str, work: Any, result: list[Tensor], *inputs: Tensor
    ) -> Tensor:
        (out,) = result
        recorder.add(name, work(sum(map(touched, (*inputs, out))), False), inputs, [out])
        ctx.save_for_backward(*inputs, out)
        ctx.event = recorder, name, work
        return out

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        (recorder, name, work), saved = ctx.event, ctx.saved_tensors
        pairs = zip(saved, ctx.needs_input_grad[4:], strict=False)
        gradients = [torch.empty_like(x) if wanted else None for x, wanted in pairs]
        inputs, outputs = (*saved, cotangent), tensors_in(gradients)
        moved = sum(map(touched, (*inputs, *outputs)))
        recorder.add(f"{name}_backward", work(moved, True), inputs, outputs)
        return None, None, None, None, *gradients
