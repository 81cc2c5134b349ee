"""Products of 64 × 64 tiles on Hopper's tensor cores.

A batch of matmuls is one block of PTX. With `plgpu.wgmma` the compiler zeroes each accumulator and
keeps a descriptor for each instruction in registers, which these kernels cannot spare; and it may
read an accumulator before the wait for it. Either way ptxas then serialises all matmuls.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.mosaic.layouts import MATRIX, SHARED_TILE, TILE
from pallas_kernels.mosaic.registers import Fragment, as_words, constant, from_words, shared_address
from pallas_kernels.runtime.launch import Ref

_T = TypeVar("_T")
_WAIT = "wgmma.wait_group.sync.aligned 0;"
_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# A descriptor's upper word: 128-byte swizzle, and 1024 bytes from eight rows to the next eight.
_LAYOUT = 0x40000040


class Transposed(NamedTuple):
    ref: Ref


Pair = tuple[Any, Any]
"""Two factors: tiles in shared memory, which may be `Transposed`. The left may be an array."""


class Sum(NamedTuple):
    start: Array | None
    pairs: Sequence[Pair]


def matmul(*pairs: Pair, **dtypes: DTypeLike) -> Array:
    """The sum of the pairs' matmuls."""
    return _multiply([Sum(None, pairs)], wait=True, **dtypes)[0]


def add_matmuls(
    *sums: tuple[Any, ...], meanwhile: Callable[[], None] | None = None, **dtypes: DTypeLike
) -> list[Array]:
    """`c + a @ b + ...` for each `(c, (a, b), ...)`. `meanwhile` runs before the wait."""
    found = _multiply([Sum(c, pairs) for c, *pairs in sums], wait=meanwhile is None, **dtypes)
    return found if meanwhile is None else _after(found, meanwhile)[0]


def overlap(
    sums: Sequence[Sequence[Pair]], meanwhile: Callable[[], _T], **dtypes: DTypeLike
) -> tuple[list[Array], _T]:
    """Several sums of matmuls, and the result of what ran while the tensor cores worked."""
    return _after(_multiply([Sum(None, pairs) for pairs in sums], wait=False, **dtypes), meanwhile)


def _after(pending: list[Array], meanwhile: Callable[[], _T]) -> tuple[list[Array], _T]:
    result = meanwhile()

    @plgpu.inline_mgpu(arg_types=([MATRIX] * len(pending),), return_type=_like(pending))
    def wait(_: object, tiles: list[Fragment]) -> Any:
        return _run([_WAIT], tiles[0].mlir_dtype, tiles, [])

    return wait(pending), result


def _multiply(
    sums: Sequence[Sum],
    *,
    wait: bool,
    factors: DTypeLike = jnp.bfloat16,
    dtype: DTypeLike = jnp.float32,
) -> list[Array]:
    """The bits of all factors are read as `factors`, whatever their own dtype is."""
    operands = [
        x.ref if isinstance(x, Transposed) else x
        for _, pairs in sums
        for pair in pairs
        for x in pair
    ]
    types = [MATRIX if isinstance(x, Array) else SHARED_TILE for x in operands]
    starts = [x.start for x in sums if x.start is not None]
    result, factor = (_NAMES[jnp.dtype(x).name] for x in (dtype, factors))
    instruction = f"wgmma.mma_async.sync.aligned.m64n64k16.{result}.{factor}.{factor}"
    width = 32 if dtype == jnp.float32 else 16
    result_type = _like([jax.ShapeDtypeStruct(TILE, dtype)] * len(sums))

    @plgpu.inline_mgpu(arg_types=([MATRIX] * len(starts), types), return_type=result_type)
    def multiply(_: object, starts: list[Fragment], operands: Any) -> Any:
        lines = [".reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
        inputs: list[Any] = []
        supply = iter(operands)

        def bind(*values: Any) -> list[str]:
            first = width * (len(sums) + len(starts)) + len(inputs)
            inputs.extend(values)
            return [f"${first + i}" for i in range(len(values))]

        def steps(name: str, is_across: bool) -> list[tuple[str, str]]:
            """For 16 terms at a time, the code that readies a factor and the name for it."""
            operand = next(supply)
            if isinstance(operand, mgpu.FragmentedArray):
                words = bind(*as_words(operand))
                return [("", _group(words[4 * i : 4 * i + 4])) for i in range(4)]
            (address,) = bind(llvm.lshr(shared_address(operand), constant(4)))
            offsets = (0x400000 + 128 * i if is_across else 2 * i for i in range(4))
            ready = f"and.b32 low, {address}, 0x3fff; add.u32 low, low, %d; "
            ready += f"mov.b64 {name}, {{low, {_LAYOUT}}};"
            return [(ready % offset, name) for offset in offsets]

        for number, (start, pairs) in enumerate(sums):
            total = _group([f"${width * number + i}" for i in range(width)])
            adds = start is not None
            for a, b in pairs:
                # The tensor cores expect both factors with the summed axis along the rows.
                across = isinstance(a, Transposed), not isinstance(b, Transposed)
                flags = ", ".join(str(int(x)) for x in across[isinstance(a, Array) :])
                for left, right in zip(steps("a", across[0]), steps("b", across[1]), strict=True):
                    lines += [left[0], right[0]]
                    lines.append(
                        f"{instruction} {total}, {left[1]}, b, {int(adds)}, 1, 1, {flags};"
                    )
                    adds = True
        lines += ["wgmma.commit_group.sync.aligned;", _WAIT * wait]
        return _run(lines, mgpu.utils.dtype_to_ir_type(dtype), starts or [None] * len(sums), inputs)

    return multiply(starts, operands)


def _run(
    lines: Sequence[str], element: ir.Type, tiles: Sequence[Any], inputs: Sequence[ir.Value]
) -> Any:
    """Runs PTX whose first operands are tiles' registers, which it updates or, if None, sets."""
    is_wide = str(element) == "f32"
    width, kind, constraint = (32, "f32", "f") if is_wide else (16, "i32", "r")
    count, split = width * len(tiles), _as_floats if is_wide else as_words
    given = [x for tile in tiles if tile is not None for x in split(tile)]
    constraints = [f"={constraint}"] * count + [*map(str, range(len(given))), *"r" * len(inputs)]
    results = llvm.inline_asm(
        ir.Type.parse(f"!llvm.struct<({', '.join([kind] * count)})>"),
        [*given, *inputs],
        "\n".join(["{", *lines, "}"]),
        ",".join([*constraints, "~{memory}"]),
        has_side_effects=True,
    )
    flat = [llvm.extractvalue(ir.Type.parse(kind), results, [i]) for i in range(count)]
    join = _from_floats if is_wide else from_words
    return [join(flat[i : i + width], element) for i in range(0, count, width)]


def _as_floats(tile: Fragment) -> list[ir.Value]:
    return [vector.extract(pair, [], [side]) for pair in tile.registers.flat for side in range(2)]


def _from_floats(floats: Sequence[ir.Value], element: ir.Type) -> Any:
    pairs = np.empty(MATRIX.to_mgpu().registers_shape(TILE), object)
    for index in range(pairs.size):
        pair = floats[2 * index : 2 * index + 2]
        pairs.flat[index] = vector.from_elements(ir.VectorType.get((2,), element), pair)
    return mgpu.FragmentedArray(_registers=pairs, _layout=MATRIX.to_mgpu(), _is_signed=None)


def _like(tiles: Sequence[Any]) -> list[Any]:
    return [plgpu.ShapeDtypeStruct(TILE, tile.dtype, layout=MATRIX) for tile in tiles]


def _group(names: Sequence[str]) -> str:
    return "{" + ", ".join(names) + "}"
