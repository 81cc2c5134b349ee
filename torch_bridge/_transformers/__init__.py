"""Runs the linear-attention layers of transformers' models on q7x2's ops."""

from typing import TypeVar

from torch import nn

from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.extras import needs
from q7x2_jax._core.layer_checks import check_kernel_choice

_Model = TypeVar("_Model", bound=nn.Module)


def patch_transformers(
    model: _Model, *, implementation: Implementation | None = None, batch_invariant: bool = False
) -> _Model:
    """Makes this model's linear-attention layers run on q7x2's ops, and returns the model.

    It serves Qwen3-Next, Qwen3.5, Qwen4, OLMo-Hybrid, Lara-mini, Kimi Linear, GLM-5.3-Flash and
    Ling-3.0. Parameters, their names and the cache's format stay, projections are still called as
    modules, and other models are untouched. Padding is skipped, and each document of a packed batch
    gets what it would get alone. A batch without a clear meaning raises.

    Args:
        model: A model, a wrapper of one, or a single layer.
        implementation: For every op that has such a kernel; the others take None. Patch again to
            change it.
        batch_invariant: As for `nn.GatedDeltaNet`. The cache's recurrent states then have another
            shape, so a cache serves only models that agree in this.

    Raises:
        ValueError: If the model has no such layer, or one that cannot be served. It is then left
            as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_kernel_choice(implementation, batch_invariant)
    with needs("transformers", "patch_transformers"):
        from torch_bridge._transformers.patch import patch

    patch(model, implementation, bool(batch_invariant))
    return model
