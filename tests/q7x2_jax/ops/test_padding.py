"""Masks and segment ids."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from q7x2_jax import apply_padding_mask, cu_seqlens_from_segment_ids, reference
from tests.support import TRITON_CALL, lower_for_cuda, normal
from tests.support.meshes import make_mesh


@pytest.mark.parametrize(
    ("shape", "mask_dtype", "width", "dtype"),
    [
        ((2, 9), bool, 2500, "bfloat16"),
        ((2, 1, 1, 14), np.int64, 5, "float32"),
        ((2, 10), np.float32, 64, "float16"),
    ],
)
def test_masked_rows_become_zero_whatever_they_held(
    implementation, shape, mask_dtype, width, dtype
):
    rng = np.random.default_rng(0)
    mask = (rng.random(shape) < 0.6).astype(mask_dtype)
    kept = mask.reshape(2, -1)[:, -9:, None] != 0
    x = normal(rng, 2, 9, width, dtype=dtype)
    wanted, poisoned = np.where(kept, x, 0), np.where(kept, x, np.nan).astype(x.dtype)
    y, pull_back = jax.vjp(
        lambda x: apply_padding_mask(x, mask, implementation=implementation), poisoned
    )
    assert y.dtype == dtype
    for got in (y, pull_back(poisoned)[0], reference.apply_padding_mask(poisoned, mask)):
        assert np.array_equal(got, wanted)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int32", "uint32", "int64", "bfloat16", "float64"]
)
def test_the_kernel_takes_a_mask_of_any_dtype(dtype):
    x, mask = np.ones((1, 3, 2), np.float32), np.array([[0, 1, 1]], jnp.dtype(dtype))
    with jax.enable_x64(True):
        assert TRITON_CALL in lower_for_cuda(apply_padding_mask, x, mask)
        assert apply_padding_mask(x, mask, implementation="triton").sum(2).tolist() == [[0, 2, 2]]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.ones((2, 3), bool), "S ≥ T=4"),
        (np.ones((2, 1, 4, 4), bool), "attention_mask must have shape"),
        (np.full((2, 4), -np.inf, np.float32), "only 0 and 1, got -inf"),
        (np.zeros((2, 4), np.float32), "only float zeros"),
        (np.zeros((2, 1, 1, 5), jnp.bfloat16), "only float zeros"),
    ],
)
def test_a_bad_mask_is_named(mask, message):
    with pytest.raises(ValueError, match=message):
        apply_padding_mask(np.zeros((2, 4, 8), np.float32), mask)


@pytest.mark.parametrize("dtype", [bool, np.int32])
def test_zeros_that_cannot_be_additive_hide_every_token(dtype):
    x, mask = np.ones((2, 4, 8), np.float32), np.zeros((2, 4), dtype)
    assert not apply_padding_mask(x, mask).any()


def test_a_float_mask_is_judged_whole_however_it_is_sharded(implementation):
    x, real = np.ones((2, 4, 8), np.float32), np.float32([[1, 1, 0, 0], [0, 0, 0, 0]])
    run = jax.jit(partial(apply_padding_mask, implementation=implementation))
    with jax.set_mesh(make_mesh(rows=2, time=2)):
        x, binary, additive = jax.device_put((x, real, -1e9 * real), jax.P("rows", "time"))
        np.testing.assert_array_equal(np.asarray(run(x, binary))[..., 0], real)
        assert np.isnan(np.asarray(run(x, additive))).all()


IDS = [[0, 0, 5, 5, 2, 5, 0], [1, 1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0, 0], [3, 0, 0, 3, 3, 0, 0]]


@pytest.mark.parametrize(
    "run", [cu_seqlens_from_segment_ids, jax.jit(cu_seqlens_from_segment_ids, static_argnums=1)]
)
def test_offsets_from_segment_ids(run):
    assert run(jnp.array(IDS), 4).tolist() == [
        [2, 4, 5, 6, 6],
        [0, 7, 7, 7, 7],
        [0] * 5,
        [0, 1, 3, 5, 5],
    ]
    assert run(jnp.zeros((2, 0), int), 1).tolist() == [[0, 0], [0, 0]]


def test_too_many_segments_raise_or_give_offsets_without_a_meaning():
    with pytest.raises(ValueError, match="a row of 3 sequences, and max_segments is 2"):
        cu_seqlens_from_segment_ids(jnp.array(IDS), 2)
    assert jax.jit(cu_seqlens_from_segment_ids, static_argnums=1)(jnp.array(IDS), 2)[
        0
    ].tolist() == [-1, -1, -1]
