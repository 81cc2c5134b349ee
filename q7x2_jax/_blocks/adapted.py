"""A kernel with a low-rank update (LoRA), which the blocks take in place of an array.

The update is multiplied by itself, as `x @ kernel + (x @ a) @ b`. Adding it to the kernel would
copy that, round the update to the kernel's precision, and need the kernel's whole gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from types import EllipsisType
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapted:
    """It has what the blocks use of an array. The experts' has their axis in front of each."""

    kernel: Array
    a: Float[Array, "*experts inputs R"]
    b: Float[Array, "..."]  # [*experts, R], and then the outputs on any number of axes.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kernel.shape

    def __len__(self) -> int:
        return len(self.kernel)

    def __getitem__(self, _: EllipsisType) -> Self:
        return self

    def reshape(self, *shape: int) -> Self:
        return replace(self, kernel=self.kernel.reshape(*shape))

    def astype(self, dtype: DTypeLike) -> Self:
        return replace(self, kernel=self.kernel.astype(dtype))


def plain(kernel: Array | Adapted) -> Array:
    return kernel.kernel if isinstance(kernel, Adapted) else kernel


def updated(
    products: Sequence[Float[Array, "B T ..."]],
    x: Float[Array, "B T ..."],
    kernels: Sequence[Array | Adapted],
    multiply: Callable[[Array, Array], Array] = jnp.matmul,
) -> list[Array]:
    """x's products with the plain kernels, each with its update's share. x is read once for all."""
    results = list(products)
    if not (adapted := {i: w for i, w in enumerate(kernels) if isinstance(w, Adapted)}):
        return results
    a = jnp.concatenate([w.a for w in adapted.values()], axis=-1).astype(x.dtype)
    *ends, _ = accumulate(w.a.shape[-1] for w in adapted.values())
    low_ranks = jnp.split(multiply(x.reshape(*x.shape[:2], -1), a), ends, axis=2)
    for (i, w), low_rank in zip(adapted.items(), low_ranks, strict=True):
        b = w.b.astype(x.dtype).reshape(*w.b.shape[: a.ndim - 1], -1)
        results[i] = _kept_whole(results[i] + multiply(low_rank, b).reshape(results[i].shape))
    return results


@jax.custom_jvp
def _kept_whole(total: Array) -> Array:
    """The same sum. For the backward pass, XLA would keep both of its terms and add them again."""
    return total


_kept_whole.defjvp(lambda primals, tangents: (jax.lax.optimization_barrier(*primals), *tangents))
