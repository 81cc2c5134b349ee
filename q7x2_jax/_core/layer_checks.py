"""Checks the arguments that the layers of Flax and of torch share."""

from typing import Literal

from q7x2_jax._core.checks import (
    check_choice,
    check_count,
    check_epsilon,
    check_flag,
    check_lower_bound,
)
from q7x2_jax._core.configs.stack import LayerOptions
from q7x2_jax._core.dispatch import Implementation, check_implementation

Precision = Literal["tf32", "tf32x3", "float32"]


class DeltaSettings:
    """Checks and keeps the arguments that a linear-attention layer has in both frameworks."""

    low_rank = full_rank_gate = batch_invariant = False
    lower_bound: float | None = None

    def _set_heads(
        self, num_k_heads: int, num_v_heads: int, head_k_dim: int, head_v_dim: int
    ) -> None:
        self.num_k_heads, self.num_v_heads = _counts(
            num_k_heads=num_k_heads, num_v_heads=num_v_heads
        )
        self.head_k_dim, self.head_v_dim = _counts(head_k_dim=head_k_dim, head_v_dim=head_v_dim)
        if num_v_heads % num_k_heads:
            raise ValueError(
                f"num_v_heads must be a multiple of num_k_heads={num_k_heads}, got {num_v_heads}"
            )

    def _set_channel_heads(
        self, num_heads: int, head_dim: int, low_rank: bool, full_rank_gate: bool
    ) -> None:
        self.num_heads, self.head_dim = _counts(num_heads=num_heads, head_dim=head_dim)
        self._set_heads(num_heads, num_heads, head_dim, head_dim)
        check_flag("low_rank", low_rank)
        check_flag("full_rank_gate", full_rank_gate)
        self.low_rank, self.full_rank_gate = bool(low_rank), bool(full_rank_gate)

    def _set_options(
        self,
        hidden_size: int,
        taps: int,
        options: LayerOptions,
        implementation: Implementation | None,
        batch_invariant: bool,
    ) -> None:
        """The norm's two options are only checked, since in torch a submodule holds them."""
        self.hidden_size, self.conv_kernel_size = _counts(
            hidden_size=hidden_size, conv_kernel_size=taps
        )
        check_kernel_size(taps)
        check_epsilon(options.eps)
        if options.eps == 0:
            raise ValueError("eps must be above 0, or padding would be normalised to NaN, got 0")
        check_choice("gate_activation", options.gate_activation, ("silu", "sigmoid"))
        check_flag("allow_neg_eigval", options.allow_neg_eigval)
        check_lower_bound(options.lower_bound)
        check_kernel_choice(implementation, batch_invariant)
        self.batch_invariant = bool(batch_invariant)
        self.allow_neg_eigval, self.implementation = bool(options.allow_neg_eigval), implementation
        self.lower_bound = options.lower_bound and float(options.lower_bound)


def _counts(**sizes: int) -> list[int]:
    for name, size in sizes.items():
        check_count(name, size)
    return [int(size) for size in sizes.values()]


def check_kernel_choice(implementation: Implementation | None, batch_invariant: bool) -> None:
    check_implementation(implementation)
    check_flag("batch_invariant", batch_invariant)
    if batch_invariant and implementation == "xla":
        raise ValueError('batch_invariant needs the kernels, got implementation="xla"')


def check_uncut(batch_invariant: bool, **cut: object) -> None:
    if batch_invariant and (given := [name for name, x in cut.items() if x is not None]):
        raise ValueError(
            f"a batch_invariant layer takes no {given[0]}: a sequence that is cut across devices "
            "is rounded differently"
        )


def check_kernel_size(conv_kernel_size: int) -> None:
    if not 2 <= conv_kernel_size <= 8:
        raise ValueError(f"conv_kernel_size must be from 2 to 8, got {conv_kernel_size}")


def check_mask_alone(mask: object, cu_seqlens: object) -> None:
    if mask is not None and cu_seqlens is not None:
        raise ValueError(
            "attention_mask and cu_seqlens cannot both be given. Tokens outside the offsets are "
            "padding, so cu_seqlens is enough."
        )


def check_precision(precision: object) -> None:
    check_choice("precision", precision, ("tf32", "tf32x3", "float32"))


def check_patch_layer(
    patch_size: int | tuple[int, ...], ranks: tuple[int, ...], **sizes: int
) -> tuple[int, ...]:
    """Checks the sizes that the Flax and the torch layer share, and gives the patch's."""
    patch = tuple(patch_size) if isinstance(patch_size, tuple | list) else (patch_size,) * 2
    if len(patch) not in ranks:
        counts = " or ".join(map(str, ranks))
        raise ValueError(f"patch_size must be one int or {counts} of them, got {patch_size!r}")
    _counts(**sizes)
    return tuple(_counts(patch_size=side)[0] for side in patch)


def check_attention_layer(width: int, key_transform: object) -> None:
    """Checks the arguments that the Flax and the torch layer share."""
    check_count("width", width)
    if not (key_transform is None or callable(key_transform)):
        raise TypeError(f"key_transform must be callable, got {type(key_transform).__name__}")
