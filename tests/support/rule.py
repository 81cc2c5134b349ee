"""Inputs for the gated delta rule."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from q7x2_jax import reference
from tests.support import as_numpy, float64, is_float, normal


def rule_inputs(
    batch=1,
    length=200,
    heads=(1, 2),
    sizes=(128, 128),
    dtype="float32",
    *,
    offsets=None,
    state=True,
    seed=0,
):
    """Unit keys and queries, and gates that forget over some twenty tokens."""
    rng = np.random.default_rng(seed)
    (key_heads, value_heads), (key_size, value_size) = heads, sizes
    q, k = (unit(normal(rng, batch, length, key_heads, key_size), dtype) for _ in "qk")
    arrays = {
        "q": q,
        "k": k,
        "v": normal(rng, batch, length, value_heads, value_size, dtype=dtype),
        "g": -np.logaddexp(0, normal(rng, batch, length, value_heads)) / 16,
        "beta": 1 / (1 + np.exp(normal(rng, batch, length, value_heads))),
    }
    count = 1
    if offsets is not None:
        arrays["cu_seqlens"] = np.asarray(offsets, np.int32)
        count = arrays["cu_seqlens"].shape[-1] - 1
    if state:
        arrays["initial_state"] = normal(rng, batch * count, value_heads, key_size, value_size)
    return arrays


def channel_inputs(*args, **options):
    """The same with a gate for each channel, from −0.001 to −1 a token."""
    arrays, rng = rule_inputs(*args, **options), np.random.default_rng(4)
    shape = (*arrays["g"].shape, arrays["k"].shape[3])
    rates = np.exp(rng.uniform(-7, 0, shape[2:])).astype(np.float32)
    return arrays | {"g": -rates * np.exp(normal(rng, *shape) - 0.5)}


def raw_inputs(*args, per_channel=True, **options):
    """The same with raw gates in the activations' dtype, and their parameters."""
    arrays, rng = rule_inputs(*args, **options), np.random.default_rng(4)
    shape = (*arrays["g"].shape, *arrays["k"].shape[3:] * per_channel)
    return arrays | {
        "g": normal(rng, *shape, dtype=arrays["v"].dtype),
        "a_log": normal(rng, shape[2], scale=0.3),
        "dt_bias": rng.uniform(-6, -1, shape[2:]).astype(np.float32),
    }


IMPLEMENTATIONS = ["xla", "triton", pytest.param("mosaic", marks=pytest.mark.hopper)]
with_mosaic = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def skip_unless_served(arrays, implementation):
    """The sizes are written out, so that a test fails if the op refuses one of them."""
    k, v = arrays["k"], arrays["v"]
    keys, values = ([128], [128]) if arrays["g"].ndim == 4 else ([96, 128], [128, 192, 256])
    is_served = k.itemsize == 2 and k.shape[3] in keys and v.shape[3] in values
    if implementation == "mosaic" and not is_served:
        pytest.skip(f"the Mosaic kernels take 16-bit heads with K in {keys} and V in {values}")


def unit(x, dtype):
    return (x / np.linalg.norm(x, axis=-1, keepdims=True)).astype(jnp.dtype(dtype))


TOKENS = ("q", "k", "v", "g", "beta")


# An id that comes back, padding at each place, single tokens, and a sequence longer than a chunk.
SEGMENT_IDS = np.array(
    [[0, 0, 3, 3, 3, 0, 0, 3, 1, 2, -1] + [3] * 70 + [0] * 3, [5] * 40 + [0] + [4] * 43], np.int32
)


def segments_of(ids):
    """The row and the slice of each sequence."""
    for row, values in enumerate(np.asarray(ids)):
        bounds = [0, *np.flatnonzero(np.diff(values)) + 1, len(values)]
        yield from ((row, slice(*x)) for x in itertools.pairwise(bounds) if values[x[0]])


def assert_positive_gates_give_the_value_or_nan(run, arrays):
    """`run` gives the output. The state grows, and then shrinks by more than kernels allow."""
    arrays["g"][0, 15], arrays["g"][0, 17] = 40, -40
    with float64():
        wide = {name: as_numpy(x) if is_float(x) else x for name, x in arrays.items()}
        wanted = jax.jit(lambda x: reference.chunk_gated_delta_rule(**x)[0])(wide)
    errors, sizes = (
        np.linalg.norm(as_numpy(x), axis=-1)
        for x in (as_numpy(run(arrays)) - as_numpy(wanted), wanted)
    )
    fits = sizes < float(jnp.finfo(arrays["v"].dtype).max)  # The others are rightly infinite.
    assert not (errors > 2e-2 * sizes)[fits | np.isfinite(errors)].any()
    assert np.isfinite(errors[0, :3]).all()  # These tokens are in another sequence, or padding.
