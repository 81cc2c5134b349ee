"""The ops that are cut along time, on eight devices, against their definitions on one."""

from functools import cache, partial

import jax
import numpy as np
import pytest
from jax import P

from q7x2_jax import parallel, reference
from tests.support import (
    TRITON_CALL,
    assert_close,
    cotangents_for,
    exact_with_gradients,
    is_float,
    normal,
    rms,
    tolerance,
)
from tests.support.meshes import compile_quickly, lower_for_h100s, make_mesh, traffic
from tests.support.rule import TOKENS, rule_inputs

PART = 12
LENGTH = 8 * PART
OFFSETS = {
    "one sequence": [[0, 96, 96, 96, 96], [0, 0, 0, 0, 96]],
    "across cuts": [[0, 5, 50, 50, 96], [3, 13, 23, 70, 90]],
    "on cuts": [[12, 24, 24, 60, 84], [0, 11, 25, 26, 37]],
}


def specs_of(arrays):
    return {name: P(None, "time") if name in (*TOKENS, "x") else P() for name in arrays}


def with_gradients(op, arrays, cotangents, *, check_vma=True, **options):
    mapped = jax.shard_map(
        lambda arrays: jax.tree.leaves(op(**arrays, axis_name="time", **options)),
        in_specs=(specs_of(arrays),),
        out_specs=[P(None, "time"), P()][: len(cotangents)],
        check_vma=check_vma,
    )
    floats = {name: x for name, x in arrays.items() if is_float(x)}
    results, pull_back = jax.vjp(lambda floats: mapped(arrays | floats), floats)
    return results, pull_back(cotangents)[0]


def compiled_for(name, arrays, **options):
    """Takes arrays like these, and holds the results and gradients against the definition."""
    own = {key: options.pop(key) for key in ("implementation", "check_vma") if key in options}
    definition, mesh = getattr(reference, name), make_mesh(time=8)
    cotangents = cotangents_for(definition, arrays, **options)
    with jax.set_mesh(mesh):
        run = partial(with_gradients, getattr(parallel, name), **own, **options)
        compiled = compile_quickly(run, arrays, cotangents)

    def check(arrays, bounds, vanishing=()):
        results, gradients = jax.block_until_ready(compiled(arrays, cotangents))
        exact, exact_gradients = exact_with_gradients(definition, arrays, cotangents, **options)
        for index, (got, wanted) in enumerate(zip(results, exact, strict=True)):
            assert_close(got, wanted, bounds.outputs, f"result {index}")
        for key, wanted in exact_gradients.items():
            bound = bounds.gate_gradients if key in ("g", "beta") else bounds.gradients
            floor = rms(exact_gradients["k"]) if key in vanishing else 0
            assert_close(gradients[key], wanted, bound, f"d{key}", floor=floor)

    return check, lambda arrays: compiled(arrays, cotangents)


def packed_inputs(offsets="across cuts"):
    return rule_inputs(2, LENGTH, (1, 2), (8, 4), offsets=OFFSETS[offsets])


@cache
def packed_rule(implementation):
    options = {"implementation": implementation, "output_final_state": True, "chunk_size": 16}
    return compiled_for("chunk_gated_delta_rule", packed_inputs(), **options)


def forgetting_at(distance):
    """Gates that do not decay, but for one −inf so many tokens from either side of each cut."""
    position = np.arange(LENGTH) % PART
    return np.where((position == distance - 1) | (position == PART - distance), -np.inf, 0)


@pytest.mark.parametrize("offsets", OFFSETS)
@pytest.mark.parametrize(
    "g", [forgetting_at(4), 0, -0.05], ids=["forgets near the cuts", "no decay", "slow decay"]
)
def test_the_rule_with_any_decay(implementation, offsets, g):
    arrays = packed_inputs(offsets)
    arrays["g"] = np.zeros_like(arrays["g"]) + np.float32(g).reshape(-1, 1)
    arrays["beta"] /= 4  # So that a state outlasts several parts.
    packed_rule(implementation)[0](arrays, tolerance("float32", rule=True))


def test_one_head_of_one_row_that_remembers_is_not_cut_off(implementation):
    arrays = packed_inputs("one sequence")
    arrays["g"][:] = -20
    arrays["g"][1, :, 1] = 0
    packed_rule(implementation)[0](arrays, tolerance("float32", rule=True))


def test_long_keys_that_make_up_for_the_decay(implementation):
    arrays = packed_inputs("one sequence")
    # Along this key each token multiplies the state by exp(−3)·(1 − 21), which is nearly −1.
    arrays["k"][:] = 21**0.5 * np.eye(8)[0]
    arrays["g"][:], arrays["beta"][:] = -3, 1
    packed_rule(implementation)[0](arrays, tolerance("float32", rule=True))


def test_nan_in_padding_and_in_a_neighbour_stays_there(implementation):
    clean, (_, run) = packed_inputs(), packed_rule(implementation)
    spoilt = jax.tree.map(np.copy, clean)
    bad = np.zeros((2, LENGTH), bool)
    bad[0, 5:50] = bad[1, :3] = bad[1, 13:23] = bad[1, 90:] = True
    bad_states = np.isin(np.arange(8), [1, 5])
    for name in TOKENS:
        spoilt[name][bad] = np.nan
    spoilt["initial_state"][bad_states] = np.nan
    for got, wanted in zip(*(jax.tree.leaves(run(x)) for x in (spoilt, clean)), strict=True):
        good = ~(bad if got.shape[1] == LENGTH else bad_states)
        assert_close(np.asarray(got)[good], np.asarray(wanted)[good], 1e-6)


def test_whole_rows_in_bfloat16_without_states_or_the_check_of_varying_axes():
    arrays = rule_inputs(1, 32, (1, 2), (8, 8), "bfloat16", state=False)
    options = {"normalize_qk": True, "scale": 0.5, "check_vma": False}
    check, _ = compiled_for("chunk_gated_delta_rule", arrays, **options)
    check(arrays, tolerance("bfloat16"))


def conv_inputs(part, offsets, taps=4):
    rng = np.random.default_rng(0)
    shapes = {"x": (2, 8 * part, 6), "weight": (6, taps), "bias": (6,)}
    arrays = {name: normal(rng, *shape) for name, shape in shapes.items()}
    if offsets is None:
        return arrays
    cu_seqlens = np.int32(OFFSETS[offsets]) * part // PART
    return arrays | {"cu_seqlens": cu_seqlens, "initial_state": normal(rng, 8, taps - 1, 6)}


@pytest.mark.parametrize(("part", "implementation"), [(PART, "triton"), (2, "xla")])
def test_the_convolution_of_packs(part, implementation):
    options = {"implementation": implementation, "output_final_state": True}
    check, _ = compiled_for("causal_conv1d", conv_inputs(part, "on cuts"), **options)
    for offsets in OFFSETS:
        check(conv_inputs(part, offsets), tolerance("float32"))


def test_the_convolution_of_whole_rows_with_one_token_on_a_device():
    arrays = conv_inputs(1, None, taps=8)
    check, _ = compiled_for("causal_conv1d", arrays, output_final_state=True, activation=None)
    check(arrays, tolerance("float32"))


def test_without_tokens_the_state_passes_through():
    arrays = rule_inputs(1, 0, (1, 2), (8, 4))
    rule = partial(parallel.chunk_gated_delta_rule, axis_name="time", output_final_state=True)
    mapped = jax.shard_map(
        lambda: rule(**arrays)[1], mesh=make_mesh(time=8), in_specs=(), out_specs=P()
    )
    np.testing.assert_array_equal(compile_quickly(mapped)(), arrays["initial_state"])


def test_what_crosses_devices_does_not_grow_with_the_length():
    def moved(length):
        arrays = rule_inputs(1, length, (1, 1), (4, 4), offsets=[0, 5, length])
        rule = partial(parallel.chunk_gated_delta_rule, axis_name="time", output_final_state=True)
        mapped = jax.shard_map(
            lambda arrays: rule(**arrays, chunk_size=16),
            mesh=make_mesh(time=8),
            in_specs=(specs_of(arrays),),
            out_specs=(P(None, "time"), P()),
        )
        return traffic(compile_quickly(mapped, arrays))

    short = moved(8 * 16)
    assert set(short) == {"collective-permute", "all-reduce"}
    assert moved(8 * 1024) == short


def test_gpus_get_the_kernels():
    arrays = rule_inputs(1, LENGTH, (1, 1), (16, 16), "bfloat16", state=False)

    def step(arrays):
        return with_gradients(parallel.chunk_gated_delta_rule, arrays, [arrays["v"]])

    lowered = lower_for_h100s(step, make_mesh(time=8), arrays, specs_of(arrays))
    assert TRITON_CALL in lowered.as_text()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"axis_name": "heads"}, ValueError, "axis_name must be an axis of a jax.shard_map"),
        ({"axis_name": ("more", "time")}, ValueError, "axis_name must be in the mesh's order"),
        ({"axis_name": None}, TypeError, "axis_name must name a mesh axis"),
        ({"cu_seqlens": np.int32([0, 17])}, ValueError, "between 0 and T=16, got 17"),
        ({"cu_seqlens": [0, 16]}, TypeError, "cu_seqlens must be an array"),
        ({"initial_state": np.zeros((8, 3, 6))}, ValueError, "initial_state must have shape"),
    ],
)
def test_bad_arguments(changes, error, message):
    def convolve(x):
        return parallel.causal_conv1d(x, np.ones((6, 4)), **{"axis_name": "time"} | changes)[0]

    cut = P(None, "time")
    mapped = jax.shard_map(convolve, mesh=make_mesh(time=8, more=1), in_specs=cut, out_specs=cut)
    with pytest.raises(error, match=message):
        jax.eval_shape(mapped, np.ones((1, 16, 6), np.float32))


@pytest.mark.parametrize("forgets", [True, False], ids=["all forget", "one channel remembers"])
def test_a_raw_gate_for_each_channel(implementation, forgets):
    arrays, rng = packed_inputs(), np.random.default_rng(1)
    arrays["g"] = rng.standard_normal((*arrays["g"].shape, 8), np.float32)
    arrays["a_log"], arrays["dt_bias"] = np.float32([0.5, 1]), np.full((2, 8), 4, np.float32)
    arrays["dt_bias"][1, 3] = 4 if forgets else -8
    arrays["dt_bias"][0, 1] = 0.5  # So that the gradients are not all tiny.
    options = {"implementation": implementation, "output_final_state": True, "chunk_size": 16}
    check, _ = compiled_for("chunk_gated_delta_rule", arrays, **options)
    check(arrays, tolerance("float32", rule=True))
