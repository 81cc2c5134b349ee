"""A barrier among a program's threads, which also runs in the interpreter."""

from functools import cache

import jax
from jax.interpreters import mlir

from pallas_kernels import compat


def barrier() -> None:
    """Lets each thread read what the others have stored."""
    _skip_in_the_interpreter()
    compat.triton().debug_barrier()


@cache
def _skip_in_the_interpreter() -> None:
    # It has one thread, and no rule for Pallas's barrier.
    (equation,) = jax.make_jaxpr(compat.triton().debug_barrier)().eqns
    mlir.register_lowering(equation.primitive, lambda _: [])
