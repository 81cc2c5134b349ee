"""The work of torch's own ops."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from q7x2_jax._core.cost import work as _work
from q7x2_jax._core.cost.work import Work
from torch_bridge._watching import short_name, tensors_in

# Each of these sets leaves out the underscore that marks an op as private or in place.
_ONE_PASS = frozenset(
    """
    all amax amin any argmax argmin avg_pool2d avg_pool2d_backward bernoulli cat clone
    constant_pad_nd cumprod cumsum elu_backward flip floor_divide fused_rms_norm
    fused_rms_norm_backward gelu gelu_backward glu glu_backward hardswish hardtanh
    hardtanh_backward leaky_relu leaky_relu_backward linalg_vector_norm log_sigmoid_backward
    log_sigmoid_forward log_softmax log_softmax_backward_data logsumexp masked_fill max
    max_pool2d_with_indices max_pool2d_with_indices_backward mean min mse_loss mse_loss_backward
    native_batch_norm native_batch_norm_backward native_dropout native_dropout_backward
    native_group_norm native_group_norm_backward native_layer_norm native_layer_norm_backward
    nll_loss_backward prod repeat roll rsub safe_softmax select_backward silu silu_backward
    slice_backward snapshot softmax softmax_backward_data softplus softplus_backward stack std sum
    to_copy tril triu var var_mean where embedding_dense_backward
    """.split()  # noqa: SIM905
)
_FILLS = frozenset(
    """
    arange eye fill full full_like linspace new_full new_ones new_zeros normal ones ones_like rand
    rand_like randint randn randn_like scalar_tensor uniform zero zeros zeros_like
    """.split()  # noqa: SIM905
)
_SELECTIONS = {"embedding", "gather", "index", "index_select", "nll_loss_forward"}
_UPDATES = {"copy", "index_put", "index_copy", "index_add", "scatter", "scatter_add"}
_NAMES = {"to_copy": "cast", "snapshot": "clone"}


def is_constant(op: Any) -> bool:
    """Whether the op brings in the numbers of a `torch.tensor(...)`, which stay readable."""
    return short_name(op) in ("lift_fresh", "lift_fresh_copy")


def touched(*tensors: Tensor) -> int:
    """The tensors' bytes, with an axis that is only broadcast counted once."""

    def elements(x: Tensor) -> int:
        if x.layout != torch.strided or x.numel() == 0:
            return x.numel()
        return math.prod(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride)

    return sum(elements(x) * x.itemsize for x in {id(x): x for x in tensors}.values())


def work_of(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Sequence[Tensor]
) -> tuple[str, Work | None]:
    """The event's name, and its work or None if there is no formula."""
    full_name = short_name(op).removeprefix("q7x2::")
    name, inputs = full_name.strip("_"), tensors_in((args, kwargs))
    if name in _PRODUCTS:
        return _PRODUCTS[name](args, inputs, outputs)
    if name.startswith("foreach_"):
        outputs = outputs or args[0]
    read, stored = touched(*(x for x in inputs if x is not kwargs.get("out"))), touched(*outputs)
    elements = max((x.numel() for x in (*inputs, *outputs)), default=0)
    if name in _FILLS:
        elements, read = 0, 0
    elif name in _SELECTIONS:
        elements, read = outputs[0].numel(), touched(*inputs[1:]) + min(stored, touched(inputs[0]))
    elif name in _UPDATES and full_name.endswith("_"):
        elements = (inputs[0] if name == "copy" else inputs[-1]).numel()
        read, stored = touched(*inputs[1:]), elements * inputs[0].itemsize
    elif name.startswith("foreach_"):
        elements = sum(x.numel() for x in args[0])
    elif not (name in _ONE_PASS or name in _UPDATES or torch.Tag.pointwise in op.tags):
        return name, None
    return _NAMES.get(name, name), _work.elementwise(elements, read + stored)


def matmul_unit(*tensors: Tensor) -> str:
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _work.product_unit(*(x.dtype for x in tensors), tf32=tf32)


def _matmul(first: int, args: Any, inputs: Any, outputs: Any) -> tuple[str, Work]:
    """The work of a matrix product whose operands are arguments `first` and `first + 1`."""
    lhs, rhs = args[first : first + 2]
    moved, unit = sum(map(touched, (*inputs, *outputs))), matmul_unit(lhs, rhs)
    return "matmul", _work.matmul(outputs[0].numel(), lhs.shape[-1], moved, unit)


def _grouped_matmul(args: Any, inputs: Any, outputs: Any) -> tuple[str, Work]:
    lhs, rhs = args[:2]
    elements, moved = outputs[0].numel(), touched(*inputs, *outputs)
    if (lhs.ndim, rhs.ndim) == (2, 2):  # The weights' gradient: each group sums over its own rows.
        elements //= max(len(outputs[0]), 1)
    elif (lhs.ndim, rhs.ndim) == (2, 3):
        moved += _work.used_groups(touched(rhs), len(rhs), len(lhs)) - touched(rhs)
    return "ragged_matmul", _work.matmul(elements, lhs.shape[-1], moved, matmul_unit(lhs, rhs))


def _convolution_work(x: Tensor, weight: Tensor, y: Tensor, transposed: bool, moved: int) -> Work:
    tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    unit = _work.product_unit(x.dtype, weight.dtype, tf32=tf32)
    elements = (x if transposed else y).numel()
    return _work.convolution(elements, math.prod(weight.shape[1:]), moved, unit)


def _convolution(args: Any, inputs: Any, outputs: Any) -> tuple[str, Work]:
    moved = touched(*inputs, *outputs)
    return "convolution", _convolution_work(args[0], args[1], outputs[0], args[6], moved)


def _convolution_backward(args: Any, inputs: Any, outputs: Any) -> tuple[str, Work]:
    work = _convolution_work(args[1], args[2], args[0], args[7], touched(*inputs, *outputs))
    return "convolution_backward", work._replace(flops=work.flops * sum(args[10][:2]))


_PRODUCTS: dict[str, Callable[..., tuple[str, Work]]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "int_mm", "scaled_mm"), partial(_matmul, 0)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), partial(_matmul, 1)),
    "grouped_mm": _grouped_matmul,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
