"""A Mosaic GPU kernel without the host function that launches it.

That function has the shapes compiled in. So the kernel is given parameters in a known order, and
what the host would do is read off its code: the size of a block, and the tensor maps for TMA.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, memref

from pallas_kernels.runtime.compat import kernel_lowering
from pallas_kernels.runtime.launch import Kernel, LeafKind, Ref, mosaic_call
from pallas_kernels.runtime.lowering.memory import ALIGNMENT
from pallas_kernels.runtime.mosaic import SCALAR, inline_ref, lower_to_mosaic, serialize_mosaic
from pallas_kernels.runtime.standalone.operand import Operand

_MOST_PROGRAMS = 2**31 - 1  # The compiler takes the grid's size for a bound.
TENSOR_MAP_BYTES = 128


class TensorMap(NamedTuple):
    """Describes a whole array to TMA."""

    pointer: int  # The array's position among the pointers.
    shape: tuple[int | None, ...]  # As the kernel sees it. None stands for the leading dimension.
    strides: tuple[int, ...]
    box: tuple[int, ...]  # The shape of a copy.
    swizzle: int  # Bytes.


class MosaicModule(NamedTuple):
    """The kernel takes 64-bit sizes and pointers, and then the tensor maps by value."""

    bytecode: bytes
    shared_bytes: int
    tensor_maps: tuple[TensorMap, ...]


def mosaic_module(
    kernel: Kernel, inputs: Sequence[Operand], outputs: Sequence[Operand]
) -> MosaicModule:
    count = kernel.leaves.count(LeafKind.SIZE)

    def body(refs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        kernel.run(refs[count:], outputs, [_pointer_as_size(ref) for ref in refs[:count]])

    def call(*arrays: jax.Array) -> Any:
        # To the caller, an output that starts as an input is one pointer given twice.
        plain = replace(kernel, leaves=())
        examples = [operand.example() for operand in outputs]
        return mosaic_call(plain, body, arrays, examples, _MOST_PROGRAMS)

    specs = [jax.ShapeDtypeStruct((1,), jnp.int32)] * count + [x.example() for x in inputs]
    with kernel_lowering(), lower_to_mosaic(call, specs) as module:
        (function,) = (
            x
            for x in module.body.operations
            if x.operation.name == "func.func" and len(x.body.blocks)
        )
        host = list(function.body.blocks[0].operations)
        arrays = [x.result for x in host if "mosaic_gpu.original_kernel_arg" in x.attributes]
        (launch,) = (x for x in host if x.operation.name == "gpu.launch")
        if len(arrays) != len(specs) + len(outputs):
            raise _unknown()
        tensor_maps = tuple(_tensor_maps(host, arrays[count:]))
        _take_arrays_first(launch, arrays, count)
        stream = io.BytesIO()
        serialize_mosaic(module, kernel.name).operation.write_bytecode(stream, desired_version=0)
        return MosaicModule(
            stream.getvalue(), _constant(launch.dynamicSharedMemorySize), tensor_maps
        )


def _pointer_as_size(ref: Ref) -> jax.Array:
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(inline_ref(written=False),), return_type=result)
    def convert(_: Any, ref: Any) -> Any:
        size = llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(ref))
        return mgpu.FragmentedArray.splat(size, (), is_signed=True)

    return convert(ref)


def _take_arrays_first(launch: Any, arrays: Sequence[Any], sizes: int) -> None:
    """Uses every array at the kernel's start, since Mosaic orders parameters by first use.

    They are passed as integers, since a pointer would be taken to be aligned to 256 bytes. The
    first `sizes` of them are not aligned at all.
    """
    with ir.InsertionPoint(launch):
        word = ir.IntegerType.get_signless(64)
        numbers = [llvm.ptrtoint(word, mgpu.utils.memref_ptr(array)) for array in arrays]
    with ir.InsertionPoint.at_block_begin(launch.body.blocks[0]):
        # The copy also keeps the compiler from seeing where a number came from.
        own = [
            llvm.inline_asm(word, [x], "mov.b64 $0, $1;", "=l,l", has_side_effects=True)
            for x in numbers
        ]
        for position, (array, number) in enumerate(zip(arrays, own, strict=True)):
            in_global_memory = llvm.inttoptr(llvm.PointerType.get(1), number)
            pointer = llvm.addrspacecast(llvm.PointerType.get(), in_global_memory)
            inner = mgpu.utils.ptr_as_memref(pointer, array.type)
            if position >= sizes:  # So that the compiler pairs up loads and stores.
                inner = memref.assume_alignment(inner, ALIGNMENT)
            for use in list(array.uses):
                if use.owner.operation.parent != launch.operation.parent:
                    use.owner.operands[use.operand_number] = inner


def _tensor_maps(host: Sequence[Any], arrays: Sequence[Any]) -> Iterator[TensorMap]:
    stores = [x.operands for x in host if x.operation.name in ("llvm.store", "memref.store")]
    calls = [x for x in host if x.operation.name == "func.call"]
    for number, call in enumerate(calls):
        if "mosaic_gpu_init_tma_desc" not in str(call.callee):
            raise _unknown()
        place, source, _, rank, _, _, swizzle, box = call.operands
        views = []
        while source not in arrays:
            source = source.owner.operands[0]
            if isinstance(source.type, ir.MemRefType) and source.type.rank == _constant(rank):
                views.append(source.type)
        shape = tuple(None if x == source.type.shape[0] else x for x in views[0].shape)
        strides, start = views[0].get_strides_and_offset()
        sizes = [_constant(x) for x, to, *_ in stores if _allocation(to) == _allocation(box)]
        (offset,) = place.owner.attributes["rawConstantIndices"]
        found = shape.count(None), start, len(sizes), offset
        if found != (1, 0, len(shape), number * TENSOR_MAP_BYTES):
            raise _unknown()
        pointer = arrays.index(source)
        yield TensorMap(pointer, shape, tuple(strides), tuple(sizes), _constant(swizzle))


def _allocation(pointer: Any) -> Any:
    while "alloca" not in pointer.owner.operation.name:
        pointer = pointer.owner.operands[0]
    return pointer


def _constant(value: Any) -> int:
    return int(ir.IntegerAttr(value.owner.attributes["value"]).value)


def _unknown() -> RuntimeError:
    return RuntimeError(f"JAX {jax.__version__} launches a Mosaic kernel in an unknown way")
