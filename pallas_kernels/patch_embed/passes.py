"""The two passes, on `x: [groups, images, C, T, H, W]` and `weight: [E, C, pt, ph, pw]`."""

import math

import jax.numpy as jnp
from jax import Array

from pallas_kernels.patch_embed import direct, gradients, halves, settings, staged
from pallas_kernels.patch_embed.direct import PatchInputs, Problem
from pallas_kernels.patch_embed.gradients import Parts
from pallas_kernels.patch_embed.matmul import Precision, is_native
from pallas_kernels.patch_embed.patches import Patches
from pallas_kernels.runtime.card import Card


def forward(
    x: Array, weight: Array, bias: Array | None, *, precision: str, card: Card
) -> tuple[Array]:
    patches = Patches.of(x.shape[2:], weight.shape[1:])
    width, kept = len(weight), Precision(precision)
    count = math.prod((*x.shape[:2], *patches.grid))
    tiling = settings.forward_tiling(count, width, patches, (x.dtype, weight.dtype), kept, card)
    problem = Problem(patches, width, kept, tiling.within(width, patches.depth))
    inputs = PatchInputs(patches.lines(x), weight.reshape(width, -1), bias)
    y = (staged if tiling.staged else direct).forward(problem, count, inputs)
    return (y.reshape(*x.shape[:2], -1, width),)


def backward(
    x: Array, weight: Array, bias: Array | None, dy: Array, *, precision: str, card: Card
) -> tuple[Array, Array, Array | None]:
    patches = Patches.of(x.shape[2:], weight.shape[1:])
    width, kept = len(weight), Precision(precision)
    groups, lines, dy = len(x), patches.lines(x), dy.reshape(-1, width)
    count, matrix = len(dy), weight.reshape(width, -1)

    def is_split(operand: Array) -> bool:
        return kept is not Precision.FLOAT32 and not is_native(dy.dtype, operand.dtype)

    if dy.dtype != jnp.bfloat16 and (is_split(x) or is_split(weight)):
        dy_parts, d_bias = halves.of_cotangent(dy, groups)
    else:
        dy_parts, d_bias = (dy,), dy.reshape(groups, -1, width).astype(jnp.float32).sum(1)

    def parts(layout: Patches, rows: int, operand: Array) -> tuple[Parts, Parts]:
        """Returns the parts of an operand, rounded as in the forward pass, and the parts of dy."""
        if not is_split(operand):
            return (operand,), (dy,)
        return halves.of_operand(layout, rows, operand, rounded=kept is Precision.TF32), dy_parts

    tiling = settings.dx_tiling(width, patches.depth, (dy.dtype, weight.dtype), kept)
    operands = parts(Patches.matrix(patches.depth), width, matrix)
    dx = gradients.of_images(Problem(patches, width, kept, tiling), lines, *operands)
    tiling = settings.dw_tiling(patches.depth, x.dtype, kept)
    d_weight = gradients.of_weight(
        Problem(patches, width, kept, tiling), groups, *parts(patches, count, lines), card
    )
    d_weight = d_weight.reshape(groups, *weight.shape)
    return dx.reshape(x.shape), d_weight, None if bias is None else d_bias
