"""Measures of error, and the float64 definitions to measure against."""

import contextlib
import functools
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.runtime.compat import abstract_gpu
from pallas_kernels.runtime.lowering.xla import TARGET

HAS_GPU = jax.default_backend() == "gpu"
HAS_HOPPER = HAS_GPU and jax.devices()[0].compute_capability == "9.0"
DTYPES = ["float32", "bfloat16", "float16"]
TRITON_CALL = TARGET


class Tolerance(NamedTuple):
    """Bounds on the root mean square of the error, over that of the float64 result."""

    outputs: float
    gradients: float
    gate_gradients: float


def tolerance(dtype, *, rule=False):
    if str(dtype).endswith("float32"):
        return Tolerance(1e-4 if rule else 1e-5, 1e-4, 1e-3)
    return Tolerance(5e-3, 1e-2, 2e-2)


def as_numpy(x):
    if hasattr(x, "detach"):
        x = x.detach().double().cpu()
    return np.asarray(x).astype(np.float64)


def rms(x):
    return float(np.sqrt(np.mean(np.square(as_numpy(x))))) if np.prod(x.shape) else 0.0


def assert_close(got, wanted, bound, name="", *, floor=0.0):
    """`floor` is the scale on which a result that vanishes is judged."""
    assert tuple(got.shape) == tuple(wanted.shape), name
    error, scale = rms(as_numpy(got) - as_numpy(wanted)), max(rms(wanted), floor)
    assert error <= bound * scale, f"{name}: error {error:.3g} against a scale of {scale:.3g}"


def normal(rng, *shape, dtype="float32", scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(jnp.dtype(dtype))


def is_float(x):
    return x is not None and jnp.issubdtype(x.dtype, jnp.floating)


@contextlib.contextmanager
def float64():
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


def _differentiate(function, options, arrays, cotangents):
    floats = {name: x for name, x in arrays.items() if is_float(x)}
    results, pull_back = jax.vjp(
        lambda floats: jax.tree.leaves(function(**(arrays | floats), **dict(options))), floats
    )
    return results, pull_back(
        [c.astype(x.dtype) for c, x in zip(cotangents, results, strict=True)]
    )[0]


@functools.lru_cache(maxsize=64)  # Tracing a few kernels pushes all else out of JAX's own caches.
def _compiled(function, options, tree, shapes, is_optimised):
    jitted = jax.jit(functools.partial(_differentiate, function, options))
    lowered = jitted.lower(*tree.unflatten(shapes))
    return lowered.compile({"xla_backend_optimization_level": 1} if is_optimised else None)


def _run(function, options, arrays, cotangents, *, is_optimised=False):
    leaves, tree = jax.tree.flatten((arrays, cotangents))
    shapes = tuple(map(jax.typeof, leaves))
    return _compiled(function, options, tree, shapes, is_optimised)(arrays, cotangents)


def with_gradients(function, arrays, cotangents, **options):
    """The results as a list, and the float arrays' gradients by name."""
    return _run(function, tuple(options.items()), arrays, cotangents)


def exact_with_gradients(function, arrays, cotangents, **options):
    wide = {name: as_numpy(x) if is_float(x) else x for name, x in arrays.items()}
    data = pickle.dumps((wide, [as_numpy(c) for c in cotangents]))
    return _exact(function, tuple(options.items()), data)


@functools.lru_cache(maxsize=16)  # Each implementation asks for the same.
def _exact(function, options, data):
    with float64():
        found = _run(function, options, *pickle.loads(data), is_optimised=len(data) > 2**20)
        return jax.tree.map(np.asarray, found)


def cotangents_for(function, arrays, **options):
    shapes = jax.eval_shape(lambda arrays: function(**arrays, **options), arrays)
    rng = np.random.default_rng(1)
    return [normal(rng, *x.shape, dtype=x.dtype) for x in jax.tree.leaves(shapes)]


def assert_matches_reference(
    name,
    arrays,
    bounds,
    *,
    implementation,
    cotangents=None,
    gates=(),
    vanishing=(),
    definition=None,
    **options,
):
    """Holds an op's results and all its gradients against its definition, and returns them."""
    import q7x2_jax

    op, definition = getattr(q7x2_jax, name), definition or getattr(q7x2_jax.reference, name)
    cotangents = cotangents or cotangents_for(op, arrays, **options)
    results, gradients = with_gradients(
        op, arrays, cotangents, implementation=implementation, **options
    )
    exact_results, exact_gradients = exact_with_gradients(definition, arrays, cotangents, **options)
    for index, (got, wanted) in enumerate(zip(results, exact_results, strict=True)):
        assert_close(got, wanted, bounds.outputs, f"result {index}")
    others = min(rms(x) for key, x in exact_gradients.items() if key not in vanishing)
    for key, wanted in exact_gradients.items():
        assert gradients[key].dtype == arrays[key].dtype
        bound = bounds.gate_gradients if key in gates else bounds.gradients
        assert_close(gradients[key], wanted, bound, f"d{key}", floor=others * (key in vanishing))
    return results, gradients


def lower_for_cuda(function, *arguments, card="NVIDIA H100"):
    """The text of the program that a GPU would get."""
    with abstract_gpu(card):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
