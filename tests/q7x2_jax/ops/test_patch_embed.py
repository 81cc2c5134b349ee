from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import q7x2_jax
from q7x2_jax.nn import PatchEmbed
from tests.support import (
    TRITON_CALL,
    assert_close,
    assert_matches_reference,
    lower_for_cuda,
    normal,
    tolerance,
)
from tests.support.patches import exact_embedding

# The shapes of x and of the weight. A long patch with E ≥ 128 is staged in float16.
SHAPES = {
    "2": ((3, 16, 6, 16), (72, 16, 2, 2)),
    "14, leftovers": ((2, 1, 30, 45), (130, 1, 14, 14)),
    "16": ((1, 3, 32, 48), (24, 3, 16, 16)),
    "20": ((2, 1, 40, 60), (128, 1, 20, 20)),
    "odd": ((12, 5, 7, 11), (19, 5, 3, 1)),
    "video": ((1, 3, 5, 28, 30), (16, 3, 2, 14, 14)),
    "one patch each": ((6, 3, 2, 14, 14), (40, 3, 2, 14, 14)),
    "very long": ((1, 5, 32, 64), (16, 5, 32, 32)),
    "many patches": ((3, 1, 20, 40), (5, 1, 2, 2)),
}
direct_and_staged = pytest.mark.parametrize("shape", ["2", "20"])


def inputs(shape, dtype="float32", weight_dtype=None):
    rng, (x, weight) = np.random.default_rng(0), SHAPES.get(shape, shape)
    parameters = {"dtype": weight_dtype or dtype}
    return {
        "x": normal(rng, *x, dtype=dtype),
        "weight": normal(rng, *weight, scale=0.05, **parameters),
        "bias": normal(rng, weight[0], scale=0.1, **parameters),
    }


@pytest.mark.parametrize(
    ("shape", "precision"),
    [*((shape, "tf32") for shape in SHAPES), ("2", "tf32x3"), ("20", "tf32x3"), ("16", "float32")],
)
def test_values(implementation, shape, precision):
    arrays = inputs(shape)
    y = q7x2_jax.patch_embed(**arrays, precision=precision, implementation=implementation)
    bound = 1e-6 if (shape, precision) == ("2", "tf32") else 1e-5
    assert_close(y, exact_embedding(**arrays, precision=precision), bound)


@pytest.mark.parametrize(
    ("shape", "precision"), [("video", "tf32"), ("many patches", "tf32x3"), ("odd", "float32")]
)
def test_gradients_and_that_leftover_pixels_are_not_read(implementation, shape, precision):
    arrays = inputs(shape)
    x, patch = arrays["x"], arrays["weight"].shape[2:]
    whole = [slice(size - size % part) for size, part in zip(x.shape[2:], patch, strict=True)]
    arrays["x"] = np.full_like(x, np.nan)
    arrays["x"][..., *whole] = x[..., *whole]
    options = {"implementation": implementation, "precision": precision}
    _, gradients = assert_matches_reference("patch_embed", arrays, tolerance("float32"), **options)
    assert not np.asarray(gradients["x"])[np.isnan(arrays["x"])].any()


@pytest.mark.parametrize(
    ("shape", "dtype", "weight_dtype"),
    [("one patch each", "bfloat16", "bfloat16"), ("2", "float16", "float32")],
)
def test_16_bits(implementation, shape, dtype, weight_dtype):
    arrays = inputs(shape, dtype, weight_dtype)
    (y,), _ = assert_matches_reference(
        "patch_embed", arrays, tolerance(dtype), implementation=implementation, flatten=False
    )
    assert y.dtype == dtype


def test_bfloat16_beyond_the_range_of_float16(implementation):
    x, weight, _ = inputs("14, leftovers", "bfloat16").values()
    x *= 2**20
    y = q7x2_jax.patch_embed(x, weight, implementation=implementation)
    assert_close(y, exact_embedding(x, weight), tolerance("bfloat16").outputs)


@direct_and_staged
def test_both_operands_round_ties_to_even(implementation, shape):
    x, weight, bias = inputs(shape).values()
    x = ((x.view(np.int32) & ~0x1FFF) | 0x1000).view(np.float32)
    weight[:] = 0
    weight[:, 0, 0, 0] = np.resize([2049, 2051], len(weight))
    y = q7x2_jax.patch_embed(x, weight, 0 * bias, implementation=implementation)
    np.testing.assert_array_equal(y, exact_embedding(x, weight))


@direct_and_staged
@pytest.mark.parametrize("precision", ["tf32", "tf32x3"])
@pytest.mark.parametrize("uneven", ["x", "weight"])
def test_a_large_value_costs_the_small_ones_nothing(implementation, shape, precision, uneven):
    arrays = inputs(shape)
    side = arrays["weight"].shape[-1]
    arrays["weight" if uneven == "x" else "x"][:, 0, ::side, ::side] = 0
    arrays[uneven][-1, 0, 0, 0] = 1e12
    y = q7x2_jax.patch_embed(**arrays, precision=precision, implementation=implementation)
    assert_close(y, exact_embedding(**arrays, precision=precision), 1e-5)


@pytest.mark.parametrize("power", [-100, -70, -49, 30, 75, 77, 100])
def test_any_magnitude(implementation, power):
    x, weight, bias = inputs("20").values()
    x, weight = np.ldexp(x, power), np.ldexp(weight, -power // 2)
    x[0, :, :20, :20] = 0
    y = q7x2_jax.patch_embed(x, weight, 0 * bias, implementation=implementation)
    assert_close(y, exact_embedding(x, weight), 1e-5)


@direct_and_staged
@pytest.mark.parametrize("precision", ["tf32", "tf32x3"])
def test_nan_and_infinity_stay_in_their_patch(implementation, shape, precision):
    arrays, options = inputs(shape), {"precision": precision, "implementation": implementation}
    wanted = np.array(q7x2_jax.patch_embed(**arrays, **options))
    side = arrays["weight"].shape[-1]
    arrays["x"].view(np.uint32)[0, 0, 0, : 3 * side : side] = 0x7F800001, 0xFFFFFFFF, 0x7F800000
    wanted[0, :2], wanted[0, 2] = np.nan, np.inf * arrays["weight"][:, 0, 0, 0]
    np.testing.assert_array_equal(q7x2_jax.patch_embed(**arrays, **options), wanted)


@pytest.mark.parametrize(
    ("x", "weight", "result"),
    [
        ((0, 3, 4, 4), (5, 3, 2, 2), (0, 4, 5)),
        ((2, 3, 1, 4), (5, 3, 2, 2), (2, 0, 5)),
        ((2, 0, 4, 4), (5, 0, 2, 2), (2, 4, 5)),
    ],
)
def test_nothing_to_multiply(x, weight, result):
    x, weight, bias = inputs((x, weight)).values()

    @jax.jit
    def both(x):
        y, pull_back = jax.vjp(
            lambda x: q7x2_jax.patch_embed(x, weight, bias, implementation="triton"), x
        )
        return y, *pull_back(y)

    y, dx = both(x)
    np.testing.assert_array_equal(y, np.broadcast_to(bias, result), strict=True)
    np.testing.assert_array_equal(dx, np.zeros_like(x), strict=True)


def test_under_vmap_scan_and_checkpoint():
    x, weight, bias = inputs("odd").values()

    def gradients(op):
        def loss(weight, x):
            embed = jax.checkpoint(lambda _, x: (None, op(x, weight, bias)))
            return jnp.sum(jax.lax.scan(embed, None, x)[1] ** 2)

        each = jax.vmap(jax.grad(loss), (None, 0))
        return jax.jit(each)(weight, x.reshape(3, 2, 2, *x.shape[1:]))

    assert_close(gradients(q7x2_jax.patch_embed), gradients(q7x2_jax.reference.patch_embed), 1e-4)


def test_the_weight_gradient_takes_no_memory_for_each_image():
    x, weight = (jax.ShapeDtypeStruct((n, 3, 2, 14, 14), jnp.float32) for n in (4096, 1280))
    gradient = jax.jit(jax.grad(lambda w, x: jnp.sum(q7x2_jax.patch_embed(x, w) ** 2)))
    memory = gradient.lower(weight, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 64 * 4 * weight.size


def test_a_gpu_gets_the_kernels():
    both = jax.value_and_grad(lambda arrays: q7x2_jax.patch_embed(**arrays).sum())
    assert lower_for_cuda(both, inputs("14, leftovers")).count(TRITON_CALL) == 8


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "tf32x3", "float32"])
@pytest.mark.parametrize(
    "shape", [((40, 16, 18, 32), (1000, 16, 2, 2)), ((5, 3, 360, 640), (1000, 3, 20, 20))]
)
def test_enough_tiles_to_fill_a_gpu(shape, precision):
    arrays = inputs(shape)
    arrays["x"][-1, 0, -1, -1] = 1e-12
    assert_matches_reference(
        "patch_embed", arrays, tolerance("float32"), implementation="triton", precision=precision
    )


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("side", [14, 16])
def test_more_than_2_to_the_31_elements(side):
    image, weight, _ = inputs(((1, 3, 224, 224), (768, 3, side, side)), "bfloat16").values()

    @jax.jit
    def ends(image):
        x = jnp.tile(image, (2**31 // image.size + 2, 1, 1, 1))
        y, pull_back = jax.vjp(lambda x: q7x2_jax.patch_embed(x, weight), x)
        return [(a[:1], a[-1:]) for a in (y, *pull_back(y))]

    (first, last), (first_dx, last_dx) = ends(image)
    assert_close(first, exact_embedding(image, weight), 5e-3)
    np.testing.assert_array_equal(last, first)
    np.testing.assert_array_equal(last_dx, first_dx)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((5, 7, 11))}, ValueError, r"x must have shape \[B, C, H, W\] or"),
        ({"x": np.ones((1, 5, 7, 11), np.uint8)}, TypeError, "x must be float32, .*got uint8"),
        ({"x": np.ones((1, 7, 11, 5))}, ValueError, r"weight must have shape \[E, C=7, ph, pw\]"),
        ({"x": np.ones((1, 5, 2, 7, 11))}, ValueError, r"\[E, C=5, pt, ph, pw\]"),
        ({"weight": np.ones((19, 5, 0, 2))}, ValueError, "patch must not be empty"),
        ({"bias": np.ones(3)}, ValueError, r"bias must have shape \[E=19\], got \[3\]"),
        ({"precision": "high"}, ValueError, "precision must be one of"),
        ({"flatten": "yes"}, TypeError, "flatten must be True or False"),
        ({"implementation": "mosaic"}, ValueError, "no such kernel"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        q7x2_jax.patch_embed(**inputs("odd") | change)


def test_the_layer():
    rngs, x = nnx.Rngs(0), inputs("video")["x"]
    norm = nnx.RMSNorm(32, rngs=rngs)
    layer = PatchEmbed((2, 14, 7), 3, 32, norm=norm, flatten=False, precision="float32", rngs=rngs)
    layer.bias[...] += 0.5
    weight = np.asarray(layer.weight[...])
    assert weight.std() == pytest.approx(weight[0].size ** -0.5, rel=0.05)
    wanted = exact_embedding(x, weight, 0.5, precision="float32").reshape(1, 2, 2, 4, 32)
    squares = np.mean(wanted**2, axis=-1, keepdims=True)
    assert_close(nnx.jit(PatchEmbed.__call__)(layer, x), wanted / np.sqrt(squares + 1e-6), 1e-5)
    gradients = nnx.to_pure_dict(nnx.jit(nnx.grad(lambda layer: layer(x).sum()))(layer))
    shapes = {"weight": (32, 3, 2, 14, 7), "bias": (32,), "norm": {"scale": (32,)}}
    assert jax.tree.map(jnp.shape, gradients) == shapes
    assert all(map(np.any, jax.tree.leaves(gradients)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"patch_size": (2,)}, ValueError, "patch_size must be one int or 2 or 3 of them"),
        ({"patch_size": 2.0}, TypeError, "patch_size must be an int"),
        ({"embed_dim": 0}, ValueError, "embed_dim must be at least 1"),
        ({"norm": nnx.LayerNorm}, TypeError, "norm must be a module"),
        ({"precision": None}, ValueError, "precision must be one of"),
    ],
)
def test_a_bad_layer_is_named(change, error, message):
    with pytest.raises(error, match=message):
        PatchEmbed(**{"patch_size": 2, "in_chans": 3, "embed_dim": 4} | change, rngs=nnx.Rngs(0))


@partial(jax.jit, static_argnums=0)
def pulled_back(implementation, x, weight, dy):
    embed = partial(q7x2_jax.patch_embed, implementation=implementation)
    return jax.vjp(embed, x, weight)[1](dy)


def one_patch_each(width=20):
    """x, the weight and a cotangent, whose gradients are plain matrix products."""
    x, weight, _ = inputs(((3, 1, 3, 3), (width, 1, 3, 3))).values()
    return x, weight, normal(np.random.default_rng(1), 3, 1, width)


def exact_gradients(x, weight, dy):
    with np.errstate(invalid="ignore"):
        x, weight = (np.float64(q7x2_jax.round_tf32(a))[:, 0] for a in (x, weight))
        return np.einsum("mce,eij->mcij", dy, weight), np.einsum("mce,mij->ecij", dy, x)


@pytest.mark.parametrize("power", [-90, 0, 90])
def test_each_row_of_a_gradient_is_accurate_beside_far_larger_ones(implementation, power):
    x, weight, dy = one_patch_each()
    dy[0, 0, 0] = 1e9
    arrays = np.ldexp(x, -power), np.ldexp(weight, -power), np.ldexp(dy, power)
    for got, wanted in zip(
        pulled_back(implementation, *arrays), exact_gradients(*arrays), strict=True
    ):
        for row, wanted_row in zip(np.asarray(got), wanted, strict=True):
            assert_close(row, wanted_row, 1e-4)


@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize("bits", [0x7F800001, 0xFFFFFFFF, 0x7F800000, 0xFF800000])
def test_gradients_of_nan_and_infinity(implementation, spoiled, bits):
    arrays = one_patch_each()
    for array in arrays:
        array.flat[:3] = 1, 0, -0.5  # Which leave nothing for a low half.
    arrays[spoiled].view(np.uint32).flat[0] = bits
    for got, wanted in zip(
        pulled_back(implementation, *arrays), exact_gradients(*arrays), strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-3)


def test_gradients_of_a_very_wide_embedding():
    arrays = one_patch_each(4200)
    for got, wanted in zip(pulled_back("triton", *arrays), exact_gradients(*arrays), strict=True):
        assert_close(got, wanted, 1e-4)
