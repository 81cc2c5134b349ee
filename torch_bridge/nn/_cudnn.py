"""`uses_tf32`: whether a convolution on CUDA would run in TF32.

`torch.compile` cannot trace that setting. But it reads a module's attribute as a constant, and
compiles again when that changes.
"""

from typing import Any

import torch


def __getattr__(name: str) -> bool:
    if name != "uses_tf32":
        raise AttributeError(name)
    # `allow_tf32` sets this too, but may raise when it is read after this has been set.
    cudnn: Any = torch.backends.cudnn
    return cudnn.enabled and cudnn.conv.fp32_precision == "tf32"
