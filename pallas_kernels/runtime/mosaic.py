"""Where Mosaic GPU differs between the supported versions of JAX, and its private interfaces."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import fragmented_array
from jax.experimental.mosaic.gpu.core import _run_serde_pass
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir
from jaxlib.mlir import ir

from pallas_kernels.runtime.compat import abstract_gpu

SCALAR = plgpu.Layout.WG_SPLAT(())


def _ask_for_the_assemblers_version_once() -> None:
    """Mosaic runs ptxas for it at every branch of a kernel, which takes a third of the lowering."""
    library: Any = getattr(getattr(fragmented_array, "mgpu_lib", None), "_mosaic_gpu_ext", None)
    if hasattr(library, "_get_ptxas_isa_version"):
        library._get_ptxas_isa_version = functools.cache(library._get_ptxas_isa_version)


_ask_for_the_assemblers_version_once()


def either(condition: Any, yes: Callable[[], None], no: Callable[[], None]) -> None:
    """`lax.cond` for long branches. Mosaic lowers the first of a switch twice, so it is empty."""
    jax.lax.switch(1 + condition.astype("int32"), [lambda: None, no, yes])


def mosaic_call(
    body: Callable[..., None], outputs: Sequence[Any], *, name: str, programs: int, warpgroups: int
) -> Any:
    """A Mosaic GPU kernel over `"program"` and `"warpgroup"`, which sets its own layouts."""
    return pl.kernel(
        body,
        out_type=tuple(outputs),
        name=name,
        mesh=plgpu.Mesh(
            grid=(programs,),
            grid_names=("program",),
            num_threads=warpgroups,
            thread_name="warpgroup",
        ),
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=0,  # No sum crosses warps.
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )


def inline_ref(*, written: bool) -> Any:
    """Describes a ref in global memory to `inline_mgpu`."""
    options: dict[str, Any] = {"write": written} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(**options)


def mosaic_load(ref: Any, layout: Any, *, optimized: bool = True) -> Any:
    index = [()] if jax.__version_info__ < (0, 11) else []
    return plgpu.load(ref, *index, layout=layout, optimized=optimized)


@contextlib.contextmanager
def lower_to_mosaic(function: Callable[..., Any], specs: Sequence[Any]) -> Iterator[Any]:
    """The module of the one Mosaic kernel that `function` calls, open for editing."""
    bytecode = _mosaic_bytecode(function, specs)
    with mlir.make_ir_context() as context, ir.Location.unknown():
        context.allow_unregistered_dialects = True
        yield _run_serde_pass(ir.Module.parse(bytecode), serialize=False)


def serialize_mosaic(module: Any, name: str) -> Any:
    """The module as the compiler takes it, with no trace of the program that lowered it."""
    module.operation.attributes["mosaic_gpu.dump_basename"] = ir.StringAttr.get(name)
    text = module.operation.get_asm(enable_debug_info=False, print_generic_op_form=True)
    return _run_serde_pass(ir.Module.parse(text), serialize=True)


def _mosaic_bytecode(function: Callable[..., Any], specs: Sequence[Any]) -> bytes:
    with abstract_gpu():
        lowered = jax.jit(function).trace(*specs).lower(lowering_platforms=("cuda",))
    module: Any = lowered.compiler_ir()
    (call,) = (
        operation
        for operation in module.body.operations[0].regions[0].blocks[0].operations
        if "mhlo.backend_config" in operation.attributes
    )
    return ir.StringAttr(ir.DictAttr(call.attributes["mhlo.backend_config"])["module"]).value_bytes
