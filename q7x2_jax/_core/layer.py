"""What the layers of Flax and torch share."""

from typing import Any, Literal

from pallas_kernels.delta_rule.common.arguments import FEW_TOKENS as FEW_TOKENS
from pallas_kernels.mixer_step import suits_one_kernel as suits_one_kernel
from q7x2_jax._core.checks import (
    check_choice,
    check_count,
    check_epsilon,
    check_flag,
    check_lower_bound,
)
from q7x2_jax._core.dispatch import check_implementation

Precision = Literal["tf32", "tf32x3", "float32"]


def is_decode_step(length: int, indices: Any) -> bool:
    """Whether rows that go on from a state take the recurrent form of the rule.

    Longer rows take the chunked form, which finds any short sequences among their offsets itself.
    """
    if indices is None:
        return length <= FEW_TOKENS
    return indices.state.ndim == 2 or (length <= FEW_TOKENS and indices.snapshot is None)


def unless_mosaic(implementation: str | None) -> Any:
    """What a layer's `implementation` means for an op other than the chunked rule."""
    return None if implementation == "mosaic" else implementation


def check_options(
    *, eps: Any, gate_activation: Any, allow_neg_eigval: Any, implementation: Any, **sizes: Any
) -> None:
    """Checks the arguments that both constructors have."""
    for name, size in sizes.items():
        check_count(name, size)
    if "num_k_heads" in sizes:
        check_head_counts(sizes["num_k_heads"], sizes["num_v_heads"])
    check_kernel_size(sizes["conv_kernel_size"])
    check_epsilon(eps)
    if eps == 0:
        raise ValueError("eps must be above 0, or padding would be normalised to NaN, got 0")
    check_choice("gate_activation", gate_activation, ("silu", "sigmoid"))
    check_flag("allow_neg_eigval", allow_neg_eigval)
    check_implementation(implementation)


def check_channel_options(
    *, low_rank: Any, full_rank_gate: Any, lower_bound: Any, **others: Any
) -> None:
    """The same for a layer with a decay for each channel."""
    check_options(**others)
    check_flag("low_rank", low_rank)
    check_flag("full_rank_gate", full_rank_gate)
    check_lower_bound(lower_bound)


def check_head_counts(num_k_heads: int, num_v_heads: int) -> None:
    if num_v_heads % num_k_heads:
        raise ValueError(
            f"num_v_heads must be a multiple of num_k_heads={num_k_heads}, got {num_v_heads}"
        )


def check_kernel_size(conv_kernel_size: int) -> None:
    if not 2 <= conv_kernel_size <= 8:
        raise ValueError(f"conv_kernel_size must be from 2 to 8, got {conv_kernel_size}")


def mask_with_offsets_error() -> ValueError:
    return ValueError(
        "attention_mask and cu_seqlens cannot both be given. Tokens outside the offsets are "
        "padding, so cu_seqlens is enough."
    )


def check_precision(precision: Any) -> None:
    check_choice("precision", precision, ("tf32", "tf32x3", "float32"))


def check_patch_layer(patch_size: Any, ranks: tuple[int, ...], **sizes: Any) -> tuple[int, ...]:
    """Checks the sizes that the Flax and the torch layer share, and gives the patch's."""
    patch = tuple(patch_size) if isinstance(patch_size, tuple | list) else (patch_size,) * 2
    if len(patch) not in ranks:
        counts = " or ".join(map(str, ranks))
        raise ValueError(f"patch_size must be one int or {counts} of them, got {patch_size!r}")
    for name, size in (*(("patch_size", part) for part in patch), *sizes.items()):
        check_count(name, size)
    return tuple(map(int, patch))


def check_attention_layer(width: Any, key_transform: Any) -> None:
    """Checks the arguments that the Flax and the torch layer share."""
    check_count("width", width)
    if not (key_transform is None or callable(key_transform)):
        raise TypeError(f"key_transform must be callable, got {type(key_transform).__name__}")
