"""Rows that are sorted by expert, each times its own expert's matrix.

For the rows of expert e:      y = x W[e]          dx = dy W[e]ᵀ          dW[e] = xᵀ dy

An expert's rows are a packed sequence, so programs find them as the other kernels do. Arrays come
as `[B, rows, ...]`, the matrices as `[B, E, D, N]`, and offsets as `[B, E + 1]`.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.sequences import Rows, Sequence, flat_rows, flatten, unflatten
from pallas_kernels.common.tiles import Span, block, ceil_div, load, program_index, store, tile_size
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_STAGES = 3


@dataclass(frozen=True)
class _Settings:
    dot: Matmul
    height: int  # Of a tile of the result.
    width: int
    depth: int  # Terms that are summed at a time.

    @classmethod
    def of(cls, dtype: jnp.dtype, height: int) -> "_Settings":
        most = 64 if dtype == jnp.float32 else 128
        height = min(tile_size(height), most)
        is_flat = height == 16  # Reading the matrices is then all of the cost.
        return cls(Matmul.of(dtype), height, 64 if is_flat else most, most // (2 - is_flat))

    @property
    def warps(self) -> int:
        return 8 if self.height == 128 else 4


def forward(x: Array, weight: Array, offsets: Array, *, card: Card) -> tuple[Array]:
    return (_multiply(x, weight, flat_rows(x.shape[1], offsets), transposed=False),)


def backward(
    x: Array, weight: Array, offsets: Array, dy: Array, *, card: Card
) -> tuple[Array, Array]:
    rows, (_, experts, depth, width) = flat_rows(x.shape[1], offsets), weight.shape
    settings = _Settings.of(x.dtype, max(depth, 32))
    tiles = ceil_div(depth, settings.height) * ceil_div(width, settings.width)
    (x_rows, dy_rows), out = flatten(x, dy), Output((len(x) * experts, depth, width), x.dtype)
    *_, d_weight = launch(
        _expert_weight_gradients,
        settings,
        rows,
        x_rows,
        dy_rows,
        out,
        programs=tiles * experts * len(x),
        warps=settings.warps,
        stages=_STAGES,
    )
    return _multiply(dy, weight, rows, transposed=True), unflatten(len(x), d_weight)[0]


def _multiply(x: Array, weight: Array, rows: Rows, *, transposed: bool) -> Array:
    (batch, length, _), width = x.shape, weight.shape[3 - transposed]
    settings = _Settings.of(x.dtype, ceil_div(length, rows.count))
    # A partition's experts are taken in turn, so it should hold about one tile's start.
    partition = min(settings.height, ceil_div(length, rows.count))
    x, weight = flatten(x, weight)
    *_, y = launch(
        _expert_products,
        settings,
        transposed,
        rows,
        partition,
        x,
        weight,
        Output((batch * length, width), x.dtype),
        programs=ceil_div(width, settings.width) * ceil_div(length, partition) * batch,
        warps=settings.warps,
        stages=_STAGES,
    )
    return unflatten(batch, y)[0]


def _expert_products(
    settings: _Settings,
    transposed: bool,
    rows: Rows,
    partition_size: Index,
    x_ref: Ref,
    weight_ref: Ref,
    y_ref: Ref,
) -> None:
    depth, width, shape = x_ref.shape[1], y_ref.shape[1], (settings.height, settings.width)
    number, partition, row = program_index(
        ceil_div(width, settings.width), ceil_div(rows.length, partition_size)
    )
    columns = block(number, settings.width, width)

    def visit(sequence: Sequence, position: Index) -> None:
        own, expert = sequence.tokens(position, settings.height), sequence.number

        def add(i: Array, total: Array) -> Array:
            terms = block(i, settings.depth, depth)
            if transposed:
                weight = load(weight_ref, expert, columns, terms).T
            else:
                weight = load(weight_ref, expert, terms, columns)
            return total + settings.dot(load(x_ref, own, terms), weight)

        y = lax.fori_loop(0, ceil_div(depth, settings.depth), add, jnp.zeros(shape, jnp.float32))
        store(y_ref, own, columns, value=y)

    def clear(span: Span) -> None:
        store(y_ref, span, columns, value=rows.nan_if_refused(row, jnp.zeros(shape, jnp.float32)))

    rows.for_each_segment(row, partition, partition_size, settings.height, visit)
    rows.for_each_padding(row, partition, partition_size, settings.height, clear)


def _expert_weight_gradients(
    settings: _Settings, rows: Rows, x_ref: Ref, dy_ref: Ref, out: Ref
) -> None:
    _, depth, width = out.shape
    across, down, expert, row = program_index(
        ceil_div(width, settings.width), ceil_div(depth, settings.height), rows.count
    )
    terms, columns = block(down, settings.height, depth), block(across, settings.width, width)
    sequence = rows.sequence(row, expert)

    def add(i: Array, total: Array) -> Array:
        own = sequence.tokens(sequence.start + i * settings.depth, settings.depth)
        return total + settings.dot(load(x_ref, own, terms).T, load(dy_ref, own, columns))

    steps = ceil_div(sequence.end - sequence.start, settings.depth)
    total = lax.fori_loop(0, steps, add, jnp.zeros((terms.size, columns.size), jnp.float32))
    store(out, sequence.number, terms, columns, value=rows.nan_if_refused(row, total))
