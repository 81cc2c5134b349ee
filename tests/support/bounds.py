"""Notices an access outside an array, for kernels in the interpreter.

A GPU's memcheck misses those within the one allocation that holds all of XLA's temporaries.
"""

import contextlib
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common.tiles import Span, iota
from pallas_kernels.runtime import interpreter
from pallas_kernels.runtime.launch import Kernel
from tests.support.strategies import SEARCHING

LARGEST = 2**31 - 1


def variants(indices, length):
    """The given indices, and others: at the edges, in disorder, and far out of range."""
    rng = np.random.default_rng(0)
    yield indices
    yield from (np.full_like(indices, x) for x in (0, 1, length, -1, LARGEST))
    for _ in range(40 if SEARCHING else 2):
        yield rng.integers(0, length + 1, indices.shape, np.int32)
        yield rng.choice(np.int32([-LARGEST, -1, 0, 3, length, LARGEST]), indices.shape)


class Watched:
    """Stands in for a ref. `faults` gets the kernel's name for each access out of bounds."""

    def __init__(self, ref, kernel, faults):
        self.ref, self.shape, self.dtype = ref, ref.shape, ref.dtype
        self.report = lambda is_fault: faults.extend([kernel] * bool(is_fault))

    def __getitem__(self, index):
        self.check(index)
        return self.ref[index]

    def __setitem__(self, index, value):
        self.check(index)
        self.ref[index] = value

    def check(self, index, mask=None):
        """Along each axis, `index` has a number, an array of numbers or a `Span`."""
        index = index if type(index) is tuple else (index,)
        shape = tuple(x.size for x in index if isinstance(x, Span))
        axes, outside = iter(range(len(shape))), []
        for item, extent in zip(index, self.shape, strict=True):
            place = item.start + iota(shape, next(axes)) if isinstance(item, Span) else item
            outside.append((place < 0) | (place >= extent))
        outside = functools.reduce(operator.or_, outside)
        jax.debug.callback(self.report, jnp.any(outside if mask is None else outside & mask))


@contextlib.contextmanager
def watching():
    """Gives the list of faults, for the kernels that are lowered and run meanwhile."""
    faults, run = [], Kernel.run

    def run_watched(kernel, inputs, outputs, sizes):
        refs = ([Watched(x, kernel.name, faults) for x in side] for side in (inputs, outputs))
        run(kernel, *refs, sizes)

    def on_tile(access):
        def checked(watched, index, *rest):
            watched.check(index, rest[-1])
            return access(watched.ref, index, *rest)

        return checked

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "run", run_watched)
        for name in ("load", "store"):
            patch.setattr(interpreter, name, on_tile(getattr(interpreter, name)))
        yield faults
        jax.effects_barrier()
