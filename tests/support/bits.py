"""Sequences on which the kernels make choices by their values, and a comparison of bits."""

import numpy as np

from tests.support import HAS_GPU
from tests.support.rule import TOKENS, channel_inputs, rule_inputs

LONGEST = 20_000 if HAS_GPU else 800
SIZES = (128, 128) if HAS_GPU else (32, 16)


def hard_sequence(gate, dtype, length, seed=0):
    """`[length, ...]` tokens. A repeated key and a steep decay begin in the middle of chunks."""
    make, rng = rule_inputs if gate == "head" else channel_inputs, np.random.default_rng(seed)
    arrays = make(1, length, (1, 2), SIZES, dtype, state=False, seed=seed)
    arrays["g"] /= 16
    for start in rng.integers(length, size=1 + length // 200):
        arrays["k"][0, start : start + 50] = arrays["k"][0, start]
        arrays["beta"][0, start : start + 50] = 1.5
    for start in rng.integers(length, size=1 + length // 300):
        arrays["g"][0, start : start + 9, 1] = -15
    return {name: arrays[name][0] for name in TOKENS}


def differing(a, b):
    """How many elements have other bits. Both zeros count as one."""
    a, b = (np.asarray(x.float().cpu() if hasattr(x, "cpu") else x, np.float32) for x in (a, b))
    assert a.shape == b.shape and np.isfinite(a).all()
    return int((a != b).sum())
