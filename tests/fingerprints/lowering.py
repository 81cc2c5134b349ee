"""Traces a sample call as for an H100, and hashes its kernels and the way that they are wired.

No name or place in the source enters a hash. The order of a kernel's arrays and operations does.
"""

import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pallas_kernels.runtime.card import H100
from pallas_kernels.runtime.compat import abstract_gpu
from pallas_kernels.runtime.launch import InPlace, Kernel, Output, launch, launch_p
from pallas_kernels.runtime.standalone import Operand, mosaic_module, triton_ir
from q7x2_jax._core.primitive import Pass
from tests.fingerprints.record import digest

_INLINED = {"jit": "jaxpr", "custom_vjp_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


class Variant(NamedTuple):
    """A kernel with all that it is compiled for."""

    kernel: Kernel
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]


class Trace:
    """A call's launches. `wiring` hashes their grids and sizes, and where each array comes from."""

    def __init__(self, call):
        self.variants, self.frames = {}, set()
        arrays = {name: x for name, x in call.arguments.items() if hasattr(x, "shape")}
        floats = [name for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)]

        def run(*arrays, names=tuple(arrays)):
            given = call.arguments | dict(zip(names, arrays, strict=True))

            def forward(*xs):
                return call.function(**given | dict(zip(floats, xs, strict=True)))

            if not call.has_gradient:
                return call.function(**given)
            results, pull_back = jax.vjp(forward, *(given[name] for name in floats))
            return results, pull_back(results)

        self.wiring = digest(self._walk(jax.make_jaxpr(run)(*arrays.values())))

    def _walk(self, closed, arguments=None):
        jaxpr = getattr(closed, "jaxpr", closed)
        values = {x: digest("argument", i) for i, x in enumerate(jaxpr.invars)}
        values |= zip(jaxpr.invars, arguments or (), strict=False)
        constants = map(_constant, getattr(closed, "consts", ()))
        values |= zip(jaxpr.constvars, constants, strict=True)

        def read(atoms):
            return [_constant(x.val) if isinstance(x, core.Literal) else values[x] for x in atoms]

        for equation in jaxpr.eqns:
            results = self._evaluate(equation, read(equation.invars))
            values |= zip(equation.outvars, results, strict=True)
        return read(jaxpr.outvars)

    def _evaluate(self, equation, inputs):
        primitive, params = equation.primitive, equation.params
        before, after = ([x.aval for x in side] for side in (equation.invars, equation.outvars))
        if primitive.name in _INLINED:
            return self._walk(params[_INLINED[primitive.name]], inputs)
        if isinstance(primitive, Pass):
            expand = partial(primitive.expand, card=H100, **params)
            return self._walk(jax.make_jaxpr(expand)(*before), inputs)
        if primitive.name == "reshape" and params["dimensions"] is None:
            return inputs
        if primitive is launch_p:
            operands = (tuple(map(Operand.of, side)) for side in (before, after))
            self.variants[Variant(params["kernel"], *operands)] = None
            frames = equation.source_info.traceback.frames
            self.frames |= {(x.file_name, x.line_num) for x in frames}
            options = params["programs"], params["sizes"], params["kernel"].in_place
        else:
            options = [self._option(params[x]) for x in sorted(params) if x != "name"]
        own = digest(primitive.name, options, inputs, [x.str_short() for x in before + after])
        return [digest(own, i) for i in range(len(after))]

    def _option(self, value):
        if isinstance(value, tuple):
            return list(map(self._option, value))
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return self._walk(value)
        return None if callable(value) else str(value)


def _constant(value):
    return digest(np.asarray(value).tobytes())


def fingerprint(variant):
    def nameless(*arguments):
        variant.kernel.function(*arguments)

    kernel = replace(variant.kernel, function=nameless)
    lower = mosaic_module if kernel.mosaic else triton_ir
    code = lower(kernel, variant.inputs, variant.outputs)
    return digest(jax.tree.leaves(code), kernel.warps, kernel.stages)


def launch_from_xla():
    """The kernels are hashed as torch launches them. This hashes what XLA is told of a launch."""

    def kernel(size, source, fresh, updated):
        pass

    def both(x, y):
        arguments = 7, x, Output.like(x), InPlace(y)
        settings = {"programs": 3, "warps": 8, "stages": 2}
        return [launch(kernel, *arguments, **settings, mosaic=x)[2:] for x in (False, True)]

    specs = (jax.ShapeDtypeStruct((size,), jnp.float32) for size in (128, 256))
    with abstract_gpu():
        text = jax.jit(both).trace(*specs).lower(lowering_platforms=("cuda",)).as_text()
    return digest(re.sub(r'(module|kernel_hash) = "([^"\\]|\\.)*"', "", text))
