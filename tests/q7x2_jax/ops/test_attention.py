"""The private softmax attention, against a dense mask in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from q7x2_jax._ops.attention.op import causal_attention
from tests.support import (
    assert_close,
    exact_with_gradients,
    normal,
    tolerance,
    with_gradients,
)

gpu = pytest.mark.gpu


def dense(q, k, v, last=None, ends=None):
    last = jnp.arange(q.shape[1])[None] if last is None else last
    seen = jnp.arange(k.shape[1]) <= last[..., None]
    seen &= True if ends is None else last[..., None] < ends[:, None]
    scores = jnp.einsum("bthgc,bshc->bthgs", q, k) / q.shape[4] ** 0.5
    return jnp.einsum("bthgs,bshc->bthgc", jax.nn.softmax(scores, where=seen[:, :, None, None]), v)


def subtree_ends(length, rng, is_tree):
    """For sequences of random lengths, in depth-first order."""
    bounds = [0, *np.sort(rng.choice(length - 1, 7, replace=False)) + 1, length]
    depths = [0, 1, 2, 2, 1, 2, 0, 1] if is_tree else [0] * 8
    after = [next((m for m in range(n + 1, 8) if depths[m] <= depths[n]), 8) for n in range(8)]
    return np.repeat(np.int32(bounds)[after], np.diff(bounds))


def arrays_for(mask, dtype, length, group, sizes):
    rng, keys = np.random.default_rng(0), length + 200 * (mask == "cache")
    arrays = {
        "q": normal(rng, 2, length, 2, group, sizes[0], dtype=dtype, scale=2),
        "k": normal(rng, 2, keys, 2, sizes[0], dtype=dtype),
        "v": normal(rng, 2, keys, 2, sizes[1], dtype=dtype),
    }
    if mask == "cache":
        arrays["last"] = np.arange(length, dtype=np.int32) + np.int32([[200], [3]])
    if mask == "trees":
        arrays["ends"] = np.stack([subtree_ends(length, rng, is_tree) for is_tree in (False, True)])
    return arrays, [normal(rng, *arrays["q"].shape[:4], sizes[1], dtype=dtype)]


@pytest.mark.parametrize(
    ("mask", "dtype", "length", "group", "sizes"),
    [
        ("causal", "bfloat16", 75, 1, (16, 16)),
        ("trees", "float32", 150, 3, (24, 8)),
        ("cache", "float32", 1, 4, (8, 8)),
        ("cache", "float16", 40, 2, (8, 8)),
        *(
            pytest.param(mask, *rest, marks=gpu)
            for mask in ("causal", "trees", "cache")
            for rest in [
                ("bfloat16", 1101, 4, (256, 256)),
                ("float16", 700, 6, (192, 128)),
                ("float32", 300, 2, (256, 256)),
            ]
        ),
        pytest.param("cache", "bfloat16", 1, 4, (256, 256), marks=gpu),
        pytest.param("cache", "bfloat16", 9, 6, (128, 128), marks=gpu),
    ],
)
def test_values_and_gradients(implementation, mask, dtype, length, group, sizes):
    arrays, cotangents = arrays_for(mask, dtype, length, group, sizes)
    with jax.default_matmul_precision("highest"):
        (out,), got = with_gradients(
            causal_attention, arrays, cotangents, implementation=implementation
        )
    (wanted_out,), wanted = exact_with_gradients(dense, arrays, cotangents)
    assert_close(out, wanted_out, tolerance(dtype).outputs)
    for name in "qkv":
        assert_close(got[name], wanted[name], tolerance(dtype).gradients, name)


def test_xla_in_several_blocks():
    arrays, _ = arrays_for("trees", "float32", 601, 1, (4, 4))
    with jax.default_matmul_precision("highest"):
        assert_close(causal_attention(**arrays, implementation="xla"), dense(**arrays), 1e-5)


def test_the_kernel_reads_no_block_that_the_mask_hides():
    """A prompt with two answers, of which the first holds NaN; then a cache's unwritten end."""
    arrays, _ = arrays_for("causal", "bfloat16", 384, 1, (16, 16))
    arrays["ends"] = np.tile(np.int32([384, 256, 384]).repeat(128), (2, 1))
    for last, hidden in (
        (None, slice(128, 256)),
        (np.full((2, 384), 100, np.int32), slice(101, 384)),
    ):
        wanted = causal_attention(**arrays, last=last, implementation="triton")
        v = arrays["v"].copy()
        v[:, hidden] = np.nan
        got = causal_attention(**arrays | {"v": v}, last=last, implementation="triton")
        assert np.array_equal(got[:, 256:], wanted[:, 256:])
