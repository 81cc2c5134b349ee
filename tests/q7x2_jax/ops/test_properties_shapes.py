"""Drawn shapes, dtypes and options against the definitions. Each example compiles, so few run."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import q7x2_jax
from tests.support import DTYPES, assert_matches_reference, normal, tolerance
from tests.support.patches import nearest_tf32
from tests.support.rule import rule_inputs
from tests.support.strategies import examples, offsets, seeds

lengths = st.sampled_from(range(1, 71))
dtypes = st.sampled_from(DTYPES)
generators = seeds.map(np.random.default_rng)


def sizes(least, most):
    return st.integers(least, 20) | st.integers(least, most)


def check(name, arrays, dtype, implementations=("xla", "triton"), **options):
    """One test serves all implementations, so that they share the definition's compilation."""
    bounds = tolerance(dtype, rule=name.endswith("rule"))
    for implementation in implementations:
        assert_matches_reference(name, arrays, bounds, implementation=implementation, **options)


def optional(data, **arrays):
    return {name: x for name, x in arrays.items() if data.draw(st.booleans(), label=name)}


def check_rule(name, data, dtype, head_sizes, implementations):
    draw = data.draw
    # The bounds are for means, which need several values: here, of g's gradient.
    length, rows = draw(lengths, label="length"), 4 if dtype == "float32" else 8
    key_heads, group = draw(st.tuples(st.integers(1, 3), st.integers(1, 3)), label="heads")
    packing = draw(st.none() | offsets(1, 2, length), label="offsets")
    arrays = rule_inputs(
        *(rows, length, (key_heads, key_heads * group), head_sizes, dtype),
        offsets=None if packing is None else packing.repeat(rows, axis=0),
        state=draw(st.booleans(), label="state"),
        seed=draw(seeds, label="seed"),
    )
    options = {x: draw(st.booleans(), label=x) for x in ("normalize_qk", "output_final_state")}
    if name.startswith("chunk"):
        options["chunk_size"] = draw(st.sampled_from([16, 32, 64]), label="chunk_size")
    # Without a state, g meets nothing but zeros at a sequence's first token.
    vanishing = () if "initial_state" in arrays else ("g",)
    check(name, arrays, dtype, implementations, gates=("g", "beta"), vanishing=vanishing, **options)


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "recurrent_gated_delta_rule"])
@examples(1, shrink=False)
@given(
    dtype=dtypes,
    head_sizes=st.tuples(sizes(3, 100), sizes(3, 100)),
    data=st.data(),
)
def test_the_rules(name, dtype, head_sizes, data):
    check_rule(name, data, dtype, head_sizes, ("xla", "triton"))


@pytest.mark.hopper
@examples(3, shrink=False)
@given(dtype=st.sampled_from(["bfloat16", "float16"]), data=st.data())
def test_the_rule_on_mosaic(dtype, data):
    check_rule("chunk_gated_delta_rule", data, dtype, (128, 128), ("mosaic",))


@examples(2, shrink=False)
@given(
    shape=st.tuples(st.integers(1, 3), lengths, sizes(5, 600)),
    taps=st.integers(2, 8),
    activation=st.sampled_from(["silu", None]),
    is_update=st.booleans(),
    dtype=dtypes,
    rng=generators,
    data=st.data(),
)
def test_the_convolution(shape, taps, activation, is_update, dtype, rng, data):
    rows, _, channels = shape
    arrays = {"x": normal(rng, *shape, dtype=dtype), "weight": normal(rng, channels, taps)}
    arrays |= optional(data, bias=normal(rng, channels))
    state = normal(rng, rows, taps - 1, channels, dtype=dtype)
    if is_update:
        check("causal_conv1d_update", arrays | {"state": state}, dtype, activation=activation)
    else:
        arrays |= optional(data, initial_state=state)
        check("causal_conv1d", arrays, dtype, activation=activation, output_final_state=True)


@examples(2, shrink=False)
@given(
    shape=st.tuples(st.lists(st.integers(1, 5), max_size=3), sizes(3, 300)),
    activation=st.sampled_from(["silu", "sigmoid"]),
    eps=st.sampled_from([1e-6, 0.5]),
    dtype=dtypes,
    rng=generators,
    data=st.data(),
)
def test_the_norm(shape, activation, eps, dtype, rng, data):
    leading, width = shape
    arrays = {name: normal(rng, *leading, width, dtype=dtype) for name in "xz"}
    arrays |= optional(data, weight=normal(rng, width))
    check("gated_rmsnorm", arrays, dtype, activation=activation, eps=eps)


@examples(2, shrink=False)
@given(
    shape=st.tuples(st.integers(2, 3), lengths, st.integers(1, 5), sizes(3, 256)),
    group=st.integers(1, 3),
    dtype=dtypes,
    rng=generators,
)
def test_the_gating(shape, group, dtype, rng):
    heads = shape[2] * group
    arrays = {name: normal(rng, *shape, dtype=dtype) for name in "qk"}
    arrays |= {name: normal(rng, *shape[:2], heads, dtype=dtype) for name in "ba"}
    arrays |= {name: normal(rng, heads) for name in ("a_log", "dt_bias")}
    check("fused_gdn_gating", arrays, dtype)


@examples(3, shrink=False)
@given(
    shape=st.tuples(st.integers(1, 3), lengths, sizes(1, 300)),
    earlier=st.integers(0, 3),
    middle=st.sampled_from([(), (1, 1)]),
    mask_dtype=st.sampled_from([bool, np.int32, np.uint8]),
    dtype=dtypes,
    rng=generators,
)
def test_the_mask(shape, earlier, middle, mask_dtype, dtype, rng):
    x, real = normal(rng, *shape, dtype=dtype), rng.random((shape[0], earlier + shape[1])) < 0.6
    x[~real[:, earlier:]] = math.nan
    mask = real.astype(mask_dtype).reshape(shape[0], *middle, real.shape[1])
    check("apply_padding_mask", {"hidden_states": x, "attention_mask": mask}, dtype)


@examples(2, shrink=False)
@given(
    tokens=st.tuples(lengths) | st.tuples(st.integers(1, 3), lengths),
    heads=st.tuples(st.integers(1, 5), st.integers(1, 3)),
    size=sizes(3, 256),
    interleaved=st.booleans(),
    weight_offset=st.sampled_from([0.0, 1.0]),
    dtype=dtypes,
    rng=generators,
    data=st.data(),
)
def test_rope(tokens, heads, size, interleaved, weight_offset, dtype, rng, data):
    rotary = size // 2 * 2 - 2 * data.draw(st.integers(0, size // 2), label="pairs that stay")
    arrays = {
        "qkv": normal(rng, *tokens, (heads[0] + 2 * heads[1]) * size, dtype=dtype),
        "positions": rng.integers(50, size=tokens[data.draw(st.integers(0, 1)) :], dtype=np.int32),
        "cos_sin_cache": normal(rng, 50, rotary),
    }
    for x in "qk":
        names = f"{x}_weight", f"{x}_bias"
        arrays |= {
            name: normal(rng, size) for name in names[: data.draw(st.integers(0, 2), label=x)]
        }
    options = {"num_q_heads": heads[0], "num_kv_heads": heads[1], "interleaved": interleaved}
    check("split_qkv_rmsnorm_rope", arrays, dtype, weight_offset=weight_offset, **options)


@examples(1, shrink=False)
@given(
    name=st.sampled_from(["parametric_attention", "parametric_attention_pool"]),
    counts=st.lists(st.sampled_from([5, 0, 1, 2, 33]), max_size=4).map(lambda x: [*x, 7]),
    padding=st.integers(0, 3),
    widths=st.tuples(sizes(3, 300), st.none() | sizes(3, 300)),
    logit_clip=st.sampled_from([None, 0.5]),
    dtype=dtypes,
    rng=generators,
)
def test_parametric_attention(name, counts, padding, widths, logit_clip, dtype, rng):
    length = sum(counts) + padding
    width, key_width = widths[0], widths[1] or widths[0]
    arrays = {
        "x": normal(rng, length, width, dtype=dtype),
        "query": normal(rng, key_width, scale=key_width**-0.5),
        "lengths": np.int32(counts),
    }
    if widths[1]:
        arrays["keys"] = normal(rng, length, key_width, dtype=dtype)
    # A sequence of one row has the weight 1, whatever its logit.
    check(name, arrays, dtype, logit_clip=logit_clip, vanishing=("query", "keys"))


@examples(2, shrink=False)
@given(
    # For each axis of an image or a video: the whole patches, a patch's size and pixels left over.
    axes=st.lists(
        st.tuples(
            st.sampled_from([2, 1, 3, 5]), st.sampled_from([3, 1, 2, 4, 7]), st.integers(1, 7)
        ),
        min_size=2,
        max_size=3,
    ),
    counts=st.tuples(st.integers(1, 3), st.integers(1, 4), sizes(5, 140)),
    precision=st.sampled_from(["tf32", "tf32x3", "float32"]),
    flatten=st.booleans(),
    dtype=dtypes,
    rng=generators,
    data=st.data(),
)
def test_patch_embedding(axes, counts, precision, flatten, dtype, rng, data):
    images, channels, embed = counts
    image = [patches * size + rest % size for patches, size, rest in axes]
    arrays = {
        "x": normal(rng, images, channels, *image, dtype=dtype),
        "weight": normal(rng, embed, channels, *(size for _, size, _ in axes), dtype=dtype),
    }
    arrays |= optional(data, bias=normal(rng, embed))
    check("patch_embed", arrays, dtype, precision=precision, flatten=flatten)


@examples(100)
@given(
    values=st.lists(st.floats(width=32), min_size=4, max_size=4),
    dropped=st.none() | st.sampled_from([0x1000, 0xFFF, 0x1001]),  # At a tie, or next to one.
    ties=st.sampled_from(["even", "away"]),
)
def test_rounding_to_tf32(values, dropped, ties):
    x = np.float32(values)
    if dropped is not None:
        x = (x.view(np.uint32) >> 13 << 13 | dropped).view(np.float32)
    rounded = np.asarray(q7x2_jax.round_tf32(x, ties=ties))
    np.testing.assert_array_equal(rounded, nearest_tf32(x, ties))
    np.testing.assert_array_equal(np.signbit(rounded), np.signbit(x))
    np.testing.assert_array_equal(q7x2_jax.round_tf32(rounded, ties=ties), rounded)


NO_TOKENS = {
    "recurrent_gated_delta_rule": dict.fromkeys("qkv", (1, 0, 1, 3))
    | dict.fromkeys(["g", "beta"], (1, 0, 1)),
    "causal_conv1d_update": {"x": (1, 0, 5), "state": (1, 1, 5), "weight": (5, 2)},
    "gated_rmsnorm": {"x": (0, 3), "z": (0, 3), "weight": (3,)},
    "fused_gdn_gating": dict.fromkeys("qk", (2, 0, 1, 3))
    | dict.fromkeys("ba", (2, 0, 1))
    | dict.fromkeys(["a_log", "dt_bias"], (1,)),
    "apply_padding_mask": {"hidden_states": (1, 0, 1), "attention_mask": (1, 0)},
    "split_qkv_rmsnorm_rope": {"qkv": (0, 12), "cos_sin_cache": (5, 2), "positions": (0,)},
}


@pytest.mark.parametrize("name", NO_TOKENS)
def test_no_tokens(name):
    arrays = {
        key: np.ones(shape, np.int32 if key in ("attention_mask", "positions") else np.float32)
        for key, shape in NO_TOKENS[name].items()
    }
    check(
        name, arrays, "float32", **{"num_q_heads": 1, "num_kv_heads": 1} if "qkv" in arrays else {}
    )


def test_a_pool_of_no_sequences_has_a_gradient():
    arrays = {"x": np.ones((1, 3), np.float32), "query": np.ones(3, np.float32)}
    check("parametric_attention_pool", arrays | {"lengths": np.int32([])}, "float32")
