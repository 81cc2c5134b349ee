"""Has XLA compile and launch Triton IR."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import numpy as np

TARGET = "__gpu$xla.gpu.triton"


def xla_call(
    name: str,
    text: str,
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    programs: int,
    warps: int,
    stages: int,
    aliases: Mapping[int, int],
) -> Sequence[jax.Array]:
    """Runs the function `name` of the IR. `aliases` maps inputs to the outputs that they become."""
    numbers = dict(grid_x=programs, grid_y=1, grid_z=1, num_warps=warps, num_stages=stages)
    attributes = {key: np.int32(number) for key, number in numbers.items()}
    call = jax.ffi.ffi_call(TARGET, outputs, input_output_aliases=dict(aliases))
    return call(*inputs, name=name, ir=text, debug=False, **attributes)


@cache
def has_compiler(device: Any) -> bool:
    """Whether XLA compiles Triton IR for a GPU. It may stop, since JAX has no more use for it."""
    return jax.__version_info__ < (0, 12, 2) or compiles_a_kernel(device)


def compiles_a_kernel(device: Any) -> bool:
    text = "tt.func public @nothing(%out: !tt.ptr<i32>) { tt.return }"
    outputs = [jax.ShapeDtypeStruct((1,), np.int32)]

    def call() -> Sequence[jax.Array]:
        return xla_call("nothing", text, [], outputs, programs=1, warps=1, stages=1, aliases={})

    mesh = jax.sharding.Mesh(np.array([device]), ("only",))
    jitted = jax.jit(call, out_shardings=jax.NamedSharding(mesh, jax.P()))
    with ThreadPoolExecutor(1) as thread:  # It has none of the caller's mesh and options.
        return thread.submit(lambda: jitted.lower().compile()).exception() is None
