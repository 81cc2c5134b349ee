"""The settings and private interfaces of JAX that tracing a kernel needs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax


@functools.cache
def kernel_effect() -> Any:
    """An effect that keeps a store or a barrier from being dropped as unused."""
    from jax._src import effects

    kind = type("KernelEffect", (effects.Effect,), {})
    effects.control_flow_allowed_effects.add_type(kind)
    return kind()


@contextlib.contextmanager
def kernel_lowering() -> Iterator[None]:
    """Shields the tracing and lowering of a kernel from the caller's JAX options."""
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision(None),
    ):
        yield


def abstract_gpu(kind: str = "NVIDIA H100") -> contextlib.AbstractContextManager[Any]:
    """Lets Pallas lower for CUDA without starting a GPU."""
    device = jax.sharding.AbstractDevice(kind, None, "gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))
