"""Whether a convolution on CUDA would run in TF32. Importing this loads torch's compiler."""

from typing import Any

import torch


@torch.compiler.assume_constant_result  # It cannot trace the setting.
def uses_tf32() -> bool:
    # `allow_tf32` sets this too, but may raise when it is read after this has been set.
    cudnn: Any = torch.backends.cudnn
    return cudnn.enabled and cudnn.conv.fp32_precision == "tf32"
