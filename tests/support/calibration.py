"""Cases for a calibration, in a module that its workers can import."""

import os
from functools import partial

import jax
import jax.numpy as jnp

from q7x2_jax.cost._calibration.cases import Case, Purpose, cases

GOOD_CASES = "elementwise(8, 2048)", "gates_backward(8, 32)"


def troubled_cases():
    """The crash takes the first good case's compiled program with it."""
    first, second = (x for x in cases(64) if x.name in GOOD_CASES)
    bad = Case(
        "bad", Purpose.FIT, lambda: (jnp.matmul, {"x": jax.ShapeDtypeStruct((2,), "float32")})
    )
    return [bad, first, Case("fatal", Purpose.FIT, partial(os._exit, 1)), second]
