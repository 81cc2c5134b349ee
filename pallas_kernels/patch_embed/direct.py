"""The forward pass in one kernel: each tile of y gathers and rounds its own operands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.common.tiles import Span, block, load, load_float, program_index, store
from pallas_kernels.patch_embed.matmul import Precision, accumulate, multiply
from pallas_kernels.patch_embed.patches import Patches
from pallas_kernels.patch_embed.settings import Tiling
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

# Tensor cores truncate their sums instead of rounding them, so the error grows with the length.
_LONGEST_TENSOR_CORE_SUM = 2048


@dataclass(frozen=True)
class Problem:
    """What the kernels are compiled for."""

    patches: Patches
    width: int
    precision: Precision
    tiling: Tiling

    def programs(self, count: int) -> int:
        return pl.cdiv(count, self.tiling.rows) * pl.cdiv(self.width, self.tiling.columns)

    def own_tile(self, count: Index) -> tuple[Span, Span]:
        """This program's tile. Columns vary fastest, so programs share patches in the cache."""
        column, row = program_index(pl.cdiv(self.width, self.tiling.columns))
        first, height = row * self.tiling.rows, self.tiling.rows
        return Span(first, height, count - first), block(column, self.tiling.columns, self.width)


class PatchInputs(NamedTuple):
    """Arrays or refs: the images' lines, W, and the bias or None."""

    x: Ref
    weight: Ref
    bias: Ref


def forward(problem: Problem, count: int, inputs: PatchInputs) -> Array:
    return launch_tiles(_patch_embed, problem, count, inputs)


def launch_tiles(
    kernel: Callable[..., None], problem: Problem, count: int, inputs: PatchInputs, *more: object
) -> Array:
    """Gives y, from a program for each of its tiles."""
    out, programs = Output((count, problem.width), inputs.x.dtype), problem.programs(count)
    warps, stages = problem.tiling.warps, problem.tiling.stages
    *_, y = launch(
        kernel, problem, count, inputs, *more, out, programs=programs, warps=warps, stages=stages
    )
    return y


def _patch_embed(problem: Problem, count: Index, inputs: PatchInputs, y_ref: Ref) -> None:
    rows, columns = problem.own_tile(count)
    store(y_ref, rows, columns, value=embed(problem, inputs, rows, columns, problem.tiling.depth))


def embed(problem: Problem, inputs: PatchInputs, rows: Span, columns: Span, depth: int) -> Array:
    """A tile of y, in float32."""
    patches, bias = problem.patches, load_bias(inputs.bias, columns)

    def step(index: Index, y: Array) -> Array:
        part = block(index, depth, patches.depth)
        x, weight = patches.load(inputs.x, rows, part), load(inputs.weight, columns, part)
        if patches.depth > _LONGEST_TENSOR_CORE_SUM and x.dtype == jnp.float32:
            return y - multiply(-x, weight, problem.precision)  # Triton would fuse an addition.
        return y + multiply(x, weight, problem.precision)

    zero = jnp.zeros((rows.size, columns.size), jnp.float32)
    return accumulate(pl.cdiv(patches.depth, depth), step, zero) + bias


def load_bias(ref: Ref | None, columns: Span) -> Array | float:
    return 0.0 if ref is None else load_float(ref, columns)[None, :]
