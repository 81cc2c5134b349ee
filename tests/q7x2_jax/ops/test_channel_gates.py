"""Both rules with a decay for each channel, and with raw gates, against their definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import q7x2_jax
from tests.support import (
    DTYPES,
    HAS_GPU,
    Tolerance,
    assert_close,
    assert_matches_reference,
    cotangents_for,
    normal,
    tolerance,
    with_gradients,
)
from tests.support.rule import (
    TOKENS,
    assert_positive_gates_give_the_value_or_nan,
    channel_inputs,
    raw_inputs,
    skip_unless_served,
    with_mosaic,
)

CHUNKED, RECURRENT = "chunk_gated_delta_rule", "recurrent_gated_delta_rule"
PACK = [3, 78, 78, 142, 290]
wide_and_narrow = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
bounds_of_the_gate = pytest.mark.parametrize("lower_bound", [None, -5.0])


def packed(dtype, offsets=PACK):
    sizes = (64, 32) if dtype == "float32" else (128, 128)
    return channel_inputs(length=300, heads=(1, 1), sizes=sizes, dtype=dtype, offsets=offsets)


def check(arrays, implementation, bounds=None, name=CHUNKED, **options):
    skip_unless_served(arrays, implementation)
    return assert_matches_reference(
        name,
        arrays,
        bounds or tolerance(arrays["v"].dtype, rule=True),
        implementation=implementation,
        gates=("g", "beta", "a_log", "dt_bias"),
        **{"output_final_state": True} | options,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@with_mosaic
def test_packed_sequences(implementation, dtype):
    check(packed(dtype), implementation)


@pytest.mark.parametrize(
    ("heads", "sizes", "dtype", "chunk_size"),
    [
        ((2, 6), (96, 192), "bfloat16", 64),
        ((1, 1), (256, 40), "bfloat16", 64),
        ((2, 2), (5, 3), "float32", 16),
    ],
)
def test_other_heads_with_beta_up_to_two(implementation, heads, sizes, dtype, chunk_size):
    arrays = channel_inputs(2, 75, heads, sizes, dtype, state=False)
    arrays["beta"] *= 2
    arrays["beta"][:, ::7] = 0
    check(arrays, implementation, chunk_size=chunk_size, normalize_qk=True)


@pytest.mark.parametrize("length", [16, 21, 32])
@pytest.mark.parametrize("filling", [None, 0.5])
def test_the_output_alone_of_one_chunk_from_a_constant_state(length, filling):
    arrays = channel_inputs(2, length, (2, 4), (16, 32), "float32", state=False)

    def output(rule, **options):
        def call(arrays):
            state = filling and jnp.full((2, 4, 16, 32), filling)
            return rule(**arrays, initial_state=state, **options)[0]

        return jax.jit(call)(arrays)

    got = output(q7x2_jax.chunk_gated_delta_rule, implementation="xla")
    assert_close(got, output(q7x2_jax.reference.chunk_gated_delta_rule), 1e-5)


@wide_and_narrow
@pytest.mark.parametrize("gate", [-1.7, -3.5, -7, -80, -np.inf])
@with_mosaic
def test_channels_that_forget_beside_channels_that_never_do(implementation, dtype, gate):
    arrays = packed(dtype)
    arrays["g"][..., ::2] = 0
    arrays["g"][..., ::5] = gate
    arrays["g"][0, [20, 141, 206], :, 1::2] = gate
    cotangents = cotangents_for(q7x2_jax.chunk_gated_delta_rule, arrays, output_final_state=True)
    # As small as those of a mean over many tokens.
    check(arrays, implementation, cotangents=[x * x.dtype.type(1e-9) for x in cotangents])


@wide_and_narrow
@with_mosaic
def test_gates_that_forget_at_every_token(implementation, dtype):
    arrays = packed(dtype)
    arrays["g"] += -19.5
    check(arrays, implementation, vanishing=("g",))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("beta", "g"), [(0.9, 0), (1.8, 0), (1.9, -0.002), (1.99, 0)])
@with_mosaic
def test_one_key_repeated(implementation, dtype, beta, g):
    arrays = packed(dtype, [0, 256, 256, 300, 300])
    arrays["k"][:], arrays["beta"][:] = arrays["k"][:, :1], beta
    arrays["g"] = g * np.random.default_rng(0).random(arrays["g"].shape, np.float32)
    check(arrays, implementation, Tolerance(5e-2, 1e-1, 1e-1))


@pytest.mark.hopper
def test_whole_rows_whose_heads_each_take_two_programs():
    arrays = channel_inputs(2, 200, (8, 8), dtype="bfloat16")
    arrays["k"][1, 64:] = arrays["k"][1, :1]
    check(arrays, "mosaic", Tolerance(1e-2, 2e-2, 3e-2))


@pytest.mark.parametrize("gates", ["slow", "fast", "one key"])
@with_mosaic
def test_thousands_of_tokens(implementation, gates):
    length = 16384 if HAS_GPU else 4200
    sizes = (128, 128) if HAS_GPU or gates == "one key" else (32, 16)
    arrays = channel_inputs(1, length, (1, 1), sizes, "bfloat16", offsets=[5, length - 9])
    arrays["g"] = arrays["g"] - 0.1 if gates == "fast" else arrays["g"] / 100
    arrays["g"][..., 0] *= gates == "fast"
    if gates == "one key":
        arrays["k"][:] = arrays["k"][:, :1]
    check(arrays, implementation, Tolerance(3e-2, 3e-2, 3e-2) if gates == "one key" else None)


@wide_and_narrow
@with_mosaic
def test_sequences_and_padding_keep_their_nan_to_themselves(implementation, dtype):
    arrays, options = packed(dtype), {"implementation": implementation, "output_final_state": True}
    skip_unless_served(arrays, implementation)
    rule = q7x2_jax.chunk_gated_delta_rule
    cotangents = cotangents_for(rule, arrays, output_final_state=True)
    (out, _), gradients = jax.device_get(with_gradients(rule, arrays, cotangents, **options))
    for x in (*(arrays[name] for name in TOKENS), cotangents[0]):
        x[0, np.r_[0:3, 78:142, 290:300]] = np.nan
    (new_out, _), new = jax.device_get(with_gradients(rule, arrays, cotangents, **options))
    others, padding = np.r_[3:78, 142:290], np.r_[0:3, 290:300]
    for before, after in ((out, new_out), *((gradients[x], new[x]) for x in TOKENS)):
        assert np.array_equal(before[0, others], after[0, others])
        assert not after[0, padding].any()


@bounds_of_the_gate
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("name", "dtype"), [(CHUNKED, "bfloat16"), (RECURRENT, "float32")])
def test_raw_gates_with_nan_in_the_padding(implementation, name, dtype, per_channel, lower_bound):
    offsets = [[2, 9, 30, 70], [0, 0, 75, 75]]
    arrays = raw_inputs(2, 75, (3, 3), (32, 16), dtype, offsets=offsets, per_channel=per_channel)
    for key in TOKENS:
        arrays[key][0, 70:] = np.nan
    check(arrays, implementation, name=name, lower_bound=lower_bound, normalize_qk=True)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("heads", "dtype", "lower_bound"), [((3, 3), "bfloat16", -5.0), ((1, 2), "float16", None)]
)
def test_raw_gates_in_the_mosaic_kernels(heads, dtype, lower_bound):
    offsets = [[2, 9, 230, 1270], [0, 0, 1275, 1275]]
    arrays = raw_inputs(2, 1275, heads, dtype=dtype, offsets=offsets)
    arrays["beta"] *= 2
    arrays["beta"][:, ::7] = 0
    arrays["g"][1, 5, :, :4] = 6e4, -6e4, 80, -80
    for key in TOKENS:
        arrays[key][0, 1270:] = np.nan
    check(arrays, "mosaic", lower_bound=lower_bound, normalize_qk=True)


@pytest.mark.parametrize("per_channel", [False, True])
def test_raw_gates_without_a_bias_and_with_segment_ids(implementation, per_channel):
    arrays = raw_inputs(1, 40, (1, 1), (16, 16), state=False, per_channel=per_channel)
    arrays["g"] += arrays.pop("dt_bias")
    arrays["segment_ids"] = np.int32([[1] * 20 + [0] * 3 + [2] * 17])
    arrays["q"][0, 21] = np.nan
    check(arrays, implementation, output_final_state=False)


@bounds_of_the_gate
def test_raw_gates_that_are_infinite_or_huge(implementation, lower_bound):
    arrays = raw_inputs(1, 40, (1, 1), (16, 16), "float16", state=False)
    arrays["g"][0, 5, :, :4] = np.inf, -np.inf, 6e4, -6e4
    arrays["a_log"] += 3
    rule, options = q7x2_jax.chunk_gated_delta_rule, {"lower_bound": lower_bound}
    cotangents = cotangents_for(rule, arrays)
    (out,), gradients = with_gradients(
        rule, arrays, cotangents, implementation=implementation, **options
    )
    assert_close(out, q7x2_jax.reference.chunk_gated_delta_rule(**arrays, **options)[0], 5e-3)
    assert all(jnp.isfinite(x).all() for x in gradients.values())


def test_equal_channels_are_one_gate_for_a_head():
    arrays = channel_inputs(1, 9, (1, 2), (4, 4))
    by_head = arrays | {"g": arrays["g"][..., 0]}
    by_channel = arrays | {"g": np.repeat(arrays["g"][..., :1], 4, axis=3)}
    rule = q7x2_jax.reference.chunk_gated_delta_rule
    assert_close(rule(**by_channel)[0], rule(**by_head)[0], 1e-6)


@pytest.mark.parametrize("name", [CHUNKED, RECURRENT])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g": (1, 9, 2, 3)}, r"g must have shape \[B=1, T=9, Hv=2, K=4\], got \[1, 9, 2, 3\]"),
        ({"g": (1, 9, 8)}, r"g must have shape \[B=1, T=9, Hv=2\], got \[1, 9, 8\]"),
        ({"dt_bias": (2,)}, r"dt_bias must have shape \[Hv=2, K=4\], got \[2\]"),
        ({"g": (1, 9, 2)}, r"dt_bias must have shape \[Hv=2\], got \[2, 4\]"),
        ({"a_log": (2, 4)}, r"a_log must have shape \[Hv=2\]"),
        ({"a_log": None}, "dt_bias is for raw gates, and needs a_log"),
        ({"a_log": None, "dt_bias": None, "lower_bound": -5}, "lower_bound is for raw gates"),
        ({"lower_bound": 0}, "lower_bound must be negative, got 0"),
        ({"lower_bound": -np.inf}, "lower_bound must be finite"),
    ],
)
def test_bad_gates_are_named(name, change, message):
    rng = np.random.default_rng(0)
    change = {key: normal(rng, *x) if isinstance(x, tuple) else x for key, x in change.items()}
    with pytest.raises(ValueError, match=message):
        getattr(q7x2_jax, name)(**raw_inputs(1, 9, (1, 2), (4, 4)) | change)


@with_mosaic
def test_positive_gates(implementation):
    def run(arrays):
        rule, options = q7x2_jax.chunk_gated_delta_rule, {"output_final_state": True}
        cotangents = cotangents_for(rule, arrays, **options)
        return with_gradients(rule, arrays, cotangents, implementation=implementation, **options)[
            0
        ][0]

    assert_positive_gates_give_the_value_or_nan(run, packed("bfloat16"))
