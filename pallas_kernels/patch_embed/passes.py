"""The two passes, on `x: [groups, images, C, T, H, W]` and `weight: [E, C, pt, ph, pw]`."""

import math

import jax.numpy as jnp
from jax import Array

from pallas_kernels.card import Card
from pallas_kernels.patch_embed import direct, gradients, staged
from pallas_kernels.patch_embed.direct import Inputs, Problem
from pallas_kernels.patch_embed.patches import Patches
from pallas_kernels.patch_embed.products import Precision
from pallas_kernels.patch_embed.settings import backward_tiling, forward_tiling


def forward(
    x: Array, weight: Array, bias: Array | None, *, precision: str, card: Card
) -> tuple[Array]:
    patches, width, kept = (
        Patches.of(x.shape[2:], weight.shape[1:]),
        len(weight),
        Precision(precision),
    )
    count = math.prod((*x.shape[:2], *patches.grid))
    tiling = forward_tiling(count, width, patches, (x.dtype, weight.dtype), kept, card)
    y = (staged if tiling.staged else direct).forward(
        Problem(patches, width, kept, tiling.within(width, patches.depth)),
        count,
        Inputs(patches.lines(x), weight.reshape(width, -1), bias),
    )
    return (y.reshape(*x.shape[:2], -1, width),)


def backward(
    x: Array, weight: Array, bias: Array | None, dy: Array, *, precision: str, card: Card
) -> tuple[Array, Array, Array | None]:
    patches, width, kept = (
        Patches.of(x.shape[2:], weight.shape[1:]),
        len(weight),
        Precision(precision),
    )
    groups, lines, dy = len(x), patches.lines(x), dy.reshape(-1, width)

    def problem(operand: Array) -> Problem:
        tiling = backward_tiling((dy.dtype, operand.dtype), kept)
        return Problem(patches, width, kept, tiling.within(patches.depth, tiling.depth))

    dx = gradients.of_images(problem(weight), lines, weight.reshape(width, -1), dy)
    d_weight = gradients.of_weight(problem(x), groups, lines, dy, card)
    d_bias = None if bias is None else dy.reshape(groups, -1, width).astype(jnp.float32).sum(1)
    return dx.reshape(x.shape), d_weight.reshape(groups, *weight.shape), d_bias
