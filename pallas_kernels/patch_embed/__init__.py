"""Patch embedding: a matmul whose left operand is scattered over an image.

    y = X·Wᵀ + bias          dX = dy·W          dW = dyᵀ·X

X is `[M, K]`, with a row for each patch, and W is `[E, K]`. There are two forward passes:

- `direct` gathers, rounds and multiplies in one kernel. It suits a short K, where the time goes
  to the launch and to writing y, and operands that need no rounding.
- `staged` gathers and rounds each operand once, into float16, and multiplies those. It suits a
  long K, where `direct` would round every element again for each tile that reads it.

The backward pass writes each float32 operand once as two bfloat16 `halves`, and multiplies those.
"""

from pallas_kernels.patch_embed.passes import backward, forward
from pallas_kernels.patch_embed.patches import Patches

__all__ = ["Patches", "backward", "forward"]
