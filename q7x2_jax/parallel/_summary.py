"""The summary of a device's part as a declared op, which is how torch reaches its kernels."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.delta_rule.common.arguments import Arguments, Tokens
from q7x2_jax._core.checks import Sizes, Spec, by_row
from q7x2_jax._core.declaration import declare
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._ops.delta_rule.shared import ROLES, split_scale
from q7x2_jax._ops.delta_rule.summary import summarize_shard


def _results(sizes: Sizes, call: Any) -> tuple[Spec, ...]:
    return tuple(Spec(sizes.shape(x), jnp.float32) for x in ("B Hv K V", "B Hv K K"))


@declare(_results, ROLES, token_axes=0, has_gradient=False, is_private=True)
def rule_summary(
    q: Float[Array, "B T Hk K"],
    k: Float[Array, "B T Hk K"],
    v: Float[Array, "B T Hv V"],
    *,
    g: Float[Array, "B T Hv"] | Float[Array, "B T Hv K"],
    beta: Float[Array, "B T Hv"],
    cu_seqlens: Int[Array, "B offsets"] | None = None,
    reverse: bool = False,
    scale: float | None = None,
    normalize_qk: bool = False,
    chunk_size: int = 64,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "B Hv K V"], Float[Array, "B Hv K K"]]:
    """S₀ and M of `summarize_shard`. Private."""
    (offsets,) = by_row(v.shape[0], cu_seqlens)
    return summarize_shard(
        Arguments(Tokens(q, k, v, g, beta), offsets=offsets),
        reverse=bool(reverse),
        scale=split_scale(scale, k.shape[3])[0],
        normalize=bool(normalize_qk),
        chunk=int(chunk_size),
        implementation=implementation,
    )
