"""The settings of JAX that tracing a kernel needs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax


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
