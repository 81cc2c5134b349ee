"""Grouped-query attention, around the softmax and its cache, which the caller supplies.

Weights are laid out by key head, each with its G query heads, so that cutting them along that axis
leaves a device with whole groups.
"""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float, Int

from q7x2_jax._blocks.common import Arrays, Axis, Shape, project, project_each
from q7x2_jax._core.configs.stack import Attention, Stack
from q7x2_jax._ops.rope.op import split_qkv_rmsnorm_rope


def attention_shapes(stack: Stack, heads: Attention) -> dict[str, Shape]:
    hidden, groups = Axis(stack.hidden, "embed"), Axis(heads.kv_heads, "heads")
    group, size = heads.q_heads // heads.kv_heads, heads.head_dim
    q_heads, k_heads = (heads.q_heads, heads.kv_heads) if stack.olmo_norms else (1, 1)
    return {
        "qkv_kernel": (hidden, groups, group + 2, size),  # A group's q heads, then its k and v.
        **({"gate_kernel": (hidden, groups, group, size)} if stack.output_gate else {}),
        **({"q_norm": (q_heads * size,), "k_norm": (k_heads * size,)} if stack.qk_norm else {}),
        "out_kernel": (groups, group, size, hidden),
    }


def attention(
    weights: Arrays,
    x: Float[Array, "B T D"],
    mix: Callable[[Array], tuple[Array, Any]],
    implementation: Any = None,
) -> tuple[Float[Array, "B T D"], Any]:
    """`mix` takes `[B, T, Hkv, G + 2, size]`, and gives `[B, T, Hq, size]` and the cache."""
    kernels = [weights[name] for name in ("qkv_kernel", "gate_kernel") if name in weights]
    qkv, *gate = project_each("btd,dkgc->btkgc", x, kernels, implementation)
    y, cache = mix(qkv)
    y = y.reshape(*x.shape[:2], *weights["out_kernel"].shape[:3])
    y = y * jax.nn.sigmoid(*gate) if gate else y
    return project("btkgc,kgcd->btd", y, weights["out_kernel"], implementation), cache


def split_heads(
    qkv: Float[Array, "B T Hkv G+2 size"],
    angles: Float[Array, "P R"],
    positions: Int[Array, "B T"],
    q_norm: Array | None,
    k_norm: Array | None,
    **options: Any,
) -> list[Array]:
    """q, k and v as `[B, T, heads, size]`, with q and k normalised and rotated."""
    batch, length, groups, heads, size = qkv.shape
    parts = split_qkv_rmsnorm_rope(  # To the op, each group is a token with one key head.
        *(qkv.reshape(batch, length, groups, heads * size), angles, positions[..., None]),
        num_q_heads=heads - 2,
        num_kv_heads=1,
        q_weight=q_norm,
        k_weight=k_norm,
        weight_offset=1.0,
        **options,
    )
    return [x.reshape(batch, length, groups * x.shape[3] // size, size) for x in parts]
