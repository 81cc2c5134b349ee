"""Rounding to TF32 and patch embedding in NumPy's float64."""

import numpy as np


def nearest_tf32(x, ties="even"):
    with np.errstate(invalid="ignore", over="ignore"):
        wide = np.asarray(x).astype(np.float64)
        spacing = np.ldexp(1.0, np.maximum(np.frexp(wide)[1] - 1, -126) - 10)
        steps = np.abs(wide) / spacing
        steps = np.rint(steps) if ties == "even" else np.floor(steps + 0.5)
        return np.copysign(steps * spacing, wide).astype(np.float32)


def exact_embedding(x, weight, bias=0.0, *, precision="tf32"):
    """`[B, patches, E]`."""
    with np.errstate(invalid="ignore"):
        x, weight = (
            (nearest_tf32(a) if precision == "tf32" else a).astype(np.float64) for a in (x, weight)
        )
        patch = weight.shape[1:]
        windows = np.lib.stride_tricks.sliding_window_view(x, patch, range(1, x.ndim))
        patches = windows[:, *(slice(None, None, part) for part in patch)]
        rows = patches.reshape(len(x), -1, weight[0].size)
        return np.einsum("bpk,ek->bpe", rows, weight.reshape(len(weight), -1)) + bias
