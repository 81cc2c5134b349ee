"""Copies a state that is about to be overwritten, so that the backward pass can read it."""

import torch
from torch import Tensor


@torch.library.custom_op("q7x2::_snapshot", mutates_args=())
def snapshot(state: Tensor) -> Tensor:
    """A dense copy that compilers cannot optimise away.

    Inductor drops a `clone` and saves its source, so that gradients come from the new state.
    """
    return state.clone(memory_format=torch.contiguous_format)


snapshot.register_fake(lambda state: state.new_empty(state.shape))
snapshot.register_autograd(lambda ctx, cotangent: cotangent)
