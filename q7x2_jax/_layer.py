"""What the Gated DeltaNet layers of Flax and torch share."""

from typing import Any

FEW_TOKENS = 8
"""Up to here, the recurrent rule's one launch serves in place of the chunked rule's several."""


def unless_mosaic(implementation: str | None) -> Any:
    """What a layer's `implementation` means for an op other than the chunked rule."""
    return None if implementation == "mosaic" else implementation


def check_head_counts(num_k_heads: int, num_v_heads: int) -> None:
    if num_v_heads % num_k_heads:
        raise ValueError(
            f"num_v_heads must be a multiple of num_k_heads={num_k_heads}, got {num_v_heads}"
        )


def check_kernel_size(conv_kernel_size: int) -> None:
    if not 2 <= conv_kernel_size <= 8:
        raise ValueError(f"conv_kernel_size must be from 2 to 8, got {conv_kernel_size}")
