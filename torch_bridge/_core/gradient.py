"""An op's gradient, for torch's autograd."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_bridge._core.definition import Definition, Job, static
from torch_bridge._core.execution import is_real, route
from torch_bridge._core.torch_internals import has_saving_hooks
from torch_bridge._direct.plan import Plan
from torch_bridge._direct.residuals import pair_for


def register_gradient(
    definition: Definition, library: torch.library.Library, forward_op: Any, backward_op: Any
) -> Any:
    """Gives the private forward op its gradient.

    Returns:
        The same as an `autograd.Function` for real tensors, which takes a tenth of the host time.
        Its arguments are the route's `run`, the options and the tensors.
    """
    count = len(definition.signature.tensors)

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor], *kept: Tensor) -> None:
        ctx.save_for_backward(*inputs[:count], *kept)
        ctx.options, ctx.floats = inputs[count:], [x.is_floating_point() for x in output]

    def gradients(ctx: Any, needed: Sequence[Any], cotangents: Sequence[Tensor]) -> list[Any]:
        wanted, everything = [bool(x) for x in needed], ctx.saved_tensors
        saved, kept = everything[:count], everything[count:]
        given = [x if real else None for x, real in zip(cotangents, ctx.floats, strict=True)]
        tensors = (*saved, *given)
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not is_real(tensors):
            found = backward_op(given, wanted, *saved, *ctx.options)
        elif kept and ctx.pair.backward is not None:
            found = ctx.pair.backward((*tensors, *kept))
        else:
            found = route(Job(definition, static(ctx.options), tuple(wanted)), tensors).run(tensors)
        supply = iter(found)
        return [next(supply) if want else None for want in wanted]

    def differentiate(ctx: Any, cotangents: Sequence[Tensor]) -> tuple[Any, ...]:
        of_tensors, of_options = ctx.needs_input_grad[:count], ctx.needs_input_grad[count:]
        # torch takes a list among the options for a list of inputs.
        nothing = [[None] * len(x) if isinstance(x, list) else None for x in of_options]
        return *gradients(ctx, of_tensors, cotangents), *nothing

    def refuse(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(f"{definition.name} has no second derivative")

    def forward(ctx: Any, run: Any, options: Sequence[Any], *tensors: Any) -> tuple[Tensor, ...]:
        # A checkpoint must save the same tensors when it runs again, perhaps as the private op.
        shares = isinstance(run, Plan) and not has_saving_hooks()
        pair = ctx.pair = pair_for(run, ctx.needs_input_grad[2:]) if shares else None
        made = (run if pair is None else pair.forward)(tensors)
        results = made if pair is None else made[: pair.results]
        save(ctx, (*tensors, *options), results, *made[len(results) :])
        return tuple(results)

    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        return None, None, *gradients(ctx, ctx.needs_input_grad[2:], cotangents)

    torch.library.register_autograd(forward_op, differentiate, setup_context=save, lib=library)
    torch.library.register_autograd(backward_op, refuse, lib=library)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(definition.name.split("::")[1], (torch.autograd.Function,), methods)
