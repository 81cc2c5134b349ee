import jax
import numpy as np
import pytest

from pallas_kernels.runtime.compat import abstract_gpu
from q7x2_jax import recurrent_gated_delta_rule, reference
from tests.support import DTYPES, assert_close, assert_matches_reference, normal, tolerance
from tests.support.rule import TOKENS, rule_inputs

OFFSETS = [2, 5, 5, 6, 11]


def forward(function, arrays, **options):
    return jax.jit(lambda arrays: function(**arrays, output_final_state=True, **options))(arrays)


def check_forward(arrays, implementation, **options):
    got = forward(recurrent_gated_delta_rule, arrays, implementation=implementation, **options)
    wanted = forward(reference.recurrent_gated_delta_rule, arrays, **options)
    for x, y in zip(got, wanted, strict=True):
        assert x.dtype == y.dtype
        assert_close(x, y, tolerance(x.dtype).outputs)
    return [np.asarray(x) for x in got]


def with_pool(arrays, indices, dtype="float32"):
    pool = normal(np.random.default_rng(3), 6, *arrays["initial_state"].shape[1:], dtype=dtype)
    return arrays | {"initial_state": pool, "state_indices": np.int32(indices)}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_decode_step(implementation, dtype):
    check_forward(rule_inputs(3, 1, (2, 4), dtype=dtype), implementation, normalize_qk=True)


@pytest.mark.parametrize(
    ("heads", "sizes"), [((10, 30), (96, 192)), ((1, 1), (256, 256)), ((2, 2), (5, 3))]
)
def test_other_heads_from_no_state(implementation, heads, sizes):
    check_forward(rule_inputs(2, 3, heads, sizes, state=False), implementation, scale=0.5)


def test_packed_sequences_with_gradients(implementation):
    arrays = rule_inputs(1, 13, sizes=(16, 16), offsets=OFFSETS)
    arrays["g"][0, 8] = -np.inf
    for name in TOKENS:
        arrays[name][0, [0, 1, 11, 12]] = np.nan
    assert_matches_reference(
        "recurrent_gated_delta_rule",
        arrays,
        tolerance("float32", rule=True),
        implementation=implementation,
        gates=("g", "beta"),
        output_final_state=True,
    )


def test_a_float16_state_above_its_range(implementation):
    arrays = rule_inputs(3, 1, (2, 4), dtype="float16")
    arrays["initial_state"] *= 1e5
    check_forward(arrays, implementation)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_pool(implementation, dtype, packed):
    arrays = rule_inputs(1, 13, offsets=OFFSETS) if packed else rule_inputs(4, 1)
    arrays = with_pool(arrays, [4, 0, -1, -(2**30)], dtype)
    out, pool = check_forward(arrays, implementation)
    assert not (out[0, 5:] if packed else out[2:]).any()
    assert np.array_equal(pool[[1, 2, 3, 5]], arrays["initial_state"][[1, 2, 3, 5]])
    assert not np.array_equal(pool[4], arrays["initial_state"][4])


def test_a_donated_pool_is_updated_in_place(implementation):
    arrays = with_pool(rule_inputs(2, 1), [4, 0])
    pool = jax.numpy.array(arrays.pop("initial_state"))
    address = pool.unsafe_buffer_pointer()
    step = jax.jit(
        lambda pool: recurrent_gated_delta_rule(
            **arrays, initial_state=pool, implementation=implementation
        ),
        donate_argnums=0,
    )
    assert step(pool)[1].unsafe_buffer_pointer() == address


@pytest.mark.parametrize("how", ["kept", "donated", "carried"])
def test_the_state_is_overwritten_only_where_that_saves_a_copy(how):
    arrays = rule_inputs(2, 1)
    state = arrays.pop("initial_state")

    def step(state, _=None):
        options = {"initial_state": state, "output_final_state": True, "implementation": "triton"}
        return recurrent_gated_delta_rule(**arrays, **options)[::-1]

    function = (lambda state: jax.lax.scan(step, state, length=1)) if how == "carried" else step
    compiled = jax.jit(function, donate_argnums=() if how == "kept" else (0,))
    with abstract_gpu():
        text = compiled.trace(state).lower(lowering_platforms=("cuda",)).as_text()
    assert ("stablehlo.output_operand_alias" in text) == (how != "kept")
    _, wanted = reference.recurrent_gated_delta_rule(
        **arrays, initial_state=state, output_final_state=True
    )
    assert_close(compiled(state)[0], wanted, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("pool", [False, True])
def test_decoding_makes_no_copy_of_the_state(pool):
    arrays = rule_inputs(4, 1, (2, 4))
    arrays = with_pool(arrays, [0, 1, 2, 3]) if pool else arrays
    step = jax.jit(
        lambda state: recurrent_gated_delta_rule(
            **arrays | {"initial_state": state}, output_final_state=True
        ),
        donate_argnums=0,
    )
    state = arrays["initial_state"]
    assert step.lower(state).compile().memory_analysis().temp_size_in_bytes < state.nbytes / 4


def test_pools_under_vmap(implementation):
    arrays = with_pool(rule_inputs(2, 1, sizes=(16, 16)), [4, 0])
    indices = np.int32([[4, 0], [1, -1]])

    def mapped(rule, **options):
        return jax.vmap(lambda slots: rule(**arrays | {"state_indices": slots}, **options))(indices)

    got = mapped(recurrent_gated_delta_rule, implementation=implementation)
    for x, y in zip(got, mapped(reference.recurrent_gated_delta_rule), strict=True):
        assert_close(x, y, 1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state_indices": np.int32([0, 6])}, "below the pool's size, P=6, got 6"),
        ({"state_indices": np.int32([0])}, r"state_indices must have shape \[sequences=2\]"),
        ({"initial_state": None}, "needs a pool as initial_state"),
    ],
)
def test_a_bad_pool_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        recurrent_gated_delta_rule(**with_pool(rule_inputs(2, 1), [4, 0]) | change)


def test_a_pool_has_no_gradient():
    arrays = with_pool(rule_inputs(2, 1), [4, 0])
    with pytest.raises(NotImplementedError, match="no gradient"):
        jax.grad(lambda v: recurrent_gated_delta_rule(**arrays | {"v": v})[0].sum())(arrays["v"])
