"""Decays like those of a trained model, whose heads forget at very different rates."""

import numpy as np

# −g for a token, by quantile, from a public audit of the 768 heads of a model with Qwen3.5-4B's
# architecture. It is one source, and has not been checked against weights.
_QUANTILES = 0, 0.05, 0.25, 0.5, 0.75, 0.95, 1
_RATES = 1.1e-4, 6.9e-4, 3.5e-3, 0.0355, 0.228, 1.17, 10.3


def trained_rates(heads: int, seed: int = 0) -> np.ndarray:
    """Each head's mean −g, evenly spread over the quantiles and then shuffled."""
    logs = np.interp((np.arange(heads) + 0.5) / heads, _QUANTILES, np.log(_RATES))
    return np.random.default_rng(seed).permutation(np.exp(logs)).astype(np.float32)
