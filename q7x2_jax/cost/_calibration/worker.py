"""A process that compiles a share of the cases, and then times them when it is asked to.

It answers each request on its pipe with a result, or with the reason for a failure as a string.
"""

import os
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import jax

from q7x2_jax._timing import kernels_us
from q7x2_jax.cost._calibration.cases import Case
from q7x2_jax.cost._calibration.inputs import RandomInputs

_REPEATS = 5
# Matmuls go to cuBLAS, as in torch. XLA would otherwise spend minutes on tuning its own.
_UNTUNED: Any = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


def serve(list_cases: Callable[[], Sequence[Case]], pipe: Connection) -> None:
    """The first request for a case compiles it, and the second one times it."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the card.
    cases, inputs = {case.name: case for case in list_cases()}, RandomInputs()
    programs: dict[str, Any] = {}
    while True:
        name = pipe.recv()
        try:
            if name in programs:
                compiled, shapes = programs[name]
                pipe.send(kernels_us(compiled, [inputs.make(shapes)], _REPEATS))
            else:
                programs[name] = _compile(cases[name])
                pipe.send(None)
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")


def _compile(case: Case) -> tuple[Any, dict[str, Any]]:
    fn, shapes = case.build()
    lowered = jax.jit(lambda arrays: fn(**arrays)).lower(shapes)
    try:
        return lowered.compile(_UNTUNED), shapes
    except jax.errors.JaxRuntimeError:  # A JAX may lack those options, or need to tune a kernel.
        return lowered.compile(), shapes
