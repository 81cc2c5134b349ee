"""The cases of patch embedding. On a CPU they are float32, and have fewer images."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.clock import ON_GPU
from benchmarks.contest import Contender, Contest
from benchmarks.ops import DTYPE, SHORTER, _contest, normal


def _rows(x: Any, weight: Any, permute: Callable[..., Any]) -> Any:
    """`[B, patches, K]`, in torch or in JAX."""
    pairs = zip(x.shape[2:], weight.shape[2:], strict=True)
    x = x.reshape(*x.shape[:2], *(n for size, part in pairs for n in (size // part, part)))
    x = permute(x, (0, *range(2, x.ndim, 2), *range(1, x.ndim, 2)))
    return x.reshape(len(x), -1, weight.reshape(len(weight), -1).shape[1])


def _convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    convolve = functional.conv2d if x.ndim == 4 else functional.conv3d
    return convolve(x, weight, bias, stride=weight.shape[2:]).flatten(2).transpose(1, 2)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(_rows(x, weight, torch.permute), weight.flatten(1), bias)


def _matmul(x: Any, weight: Any, bias: Any, *, tf32: bool) -> Any:
    rows, matrix = _rows(x, weight, jnp.transpose), weight.reshape(len(weight), -1)
    return jnp.matmul(rows, matrix.T, precision="high" if tf32 else "highest") + bias


@contextmanager
def _torch_tf32(allowed: bool) -> Iterator[None]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before


def embedding(
    images: tuple[int, ...],
    patch: tuple[int, ...],
    width: int,
    precision: str = "tf32",
    *,
    dtype: torch.dtype = torch.float32,
    backward: bool = False,
) -> Contest:
    """The peers of `"tf32x3"` run in float32, since they have nothing between that and TF32."""
    tf32 = precision == "tf32"
    inputs = {
        "x": normal(max(images[0] // SHORTER, 1), *images[1:], dtype=dtype),
        "weight": normal(width, images[1], *patch, dtype=dtype) / 32,
        "bias": normal(width, dtype=dtype),
    }
    peers = [
        Contender(f"Conv{len(patch)}d", _convolution),
        Contender("cuBLAS" if ON_GPU else "torch matmul", _linear),
        Contender("XLA matmul", partial(_matmul, tf32=tf32), in_jax=True),
    ]
    contest = _contest("patch_embed", inputs, peers, backward=backward, precision=precision)
    bound = (2e-3 if tf32 else 1e-4) if dtype == torch.float32 else contest.bound
    return replace(contest, bound=bound, setting=partial(_torch_tf32, tf32))


_LATENT, _FRAME = (16, 18, 32), (3, 360, 640)
_VIT = (64, 3, 224, 224), (16, 16), 768
_QWEN = (16384, 3, 2, 14, 14), (2, 14, 14), 1280

CASES: dict[str, Callable[[], Contest]] = {
    **{f"patch 2, batch {n}": partial(embedding, (n, *_LATENT), (2, 2), 1024) for n in (3, 6, 32)},
    **{f"patch 20, batch {n}": partial(embedding, (n, *_FRAME), (20, 20), 1024) for n in (1, 32)},
    "patch 20, batch 1, tf32x3": partial(embedding, (1, *_FRAME), (20, 20), 1024, "tf32x3"),
    "patch 16, batch 64": partial(embedding, *_VIT),
    "patch 16, batch 64, training": partial(embedding, *_VIT, backward=True),
    "patch 2×14×14, Qwen-VL": partial(embedding, *_QWEN, dtype=DTYPE),
}
