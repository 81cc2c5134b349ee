"""`segment_ids` on the rules and the convolution."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import P

import q7x2_jax
from tests.support import (
    assert_close,
    assert_matches_reference,
    cotangents_for,
    lower_for_cuda,
    normal,
    tolerance,
    with_gradients,
)
from tests.support.meshes import compile_quickly, make_mesh, traffic
from tests.support.rule import SEGMENT_IDS, rule_inputs, segments_of

NAMES = ["chunk_gated_delta_rule", "recurrent_gated_delta_rule", "causal_conv1d"]
PADDING = SEGMENT_IDS == 0


def inputs(name, dtype="float32", sizes=(16, 16)):
    if name != "causal_conv1d":
        return rule_inputs(*SEGMENT_IDS.shape, sizes=sizes, dtype=dtype, state=False)
    rng = np.random.default_rng(0)
    x = normal(rng, *SEGMENT_IDS.shape, 8, dtype=dtype)
    return {"x": x, "weight": normal(rng, 8, 4), "bias": normal(rng, 8)}


def over_tokens(function, arrays):
    return {k: function(x) if x.shape[:2] == PADDING.shape else x for k, x in arrays.items()}


def with_nan(where, x):
    return np.where(where.reshape(where.shape + (1,) * (x.ndim - 2)), np.nan, x).astype(x.dtype)


@pytest.mark.parametrize("name", NAMES[1:])
def test_the_definition_runs_each_sequence_alone(name):
    arrays, definition = inputs(name), jax.jit(getattr(q7x2_jax.reference, name))
    out = np.asarray(definition(**arrays, segment_ids=SEGMENT_IDS)[0])
    assert not out[PADDING].any()
    for row, span in segments_of(SEGMENT_IDS):
        moved = over_tokens(partial(np.roll, shift=-span.start, axis=1), arrays)
        wanted = definition(**moved)[0][row, : span.stop - span.start]
        assert_close(out[row, span], wanted, 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_results_and_gradients_with_nan_in_the_padding(name, implementation):
    arrays = over_tokens(partial(with_nan, PADDING), inputs(name)) | {"segment_ids": SEGMENT_IDS}
    (cotangent,) = cotangents_for(getattr(q7x2_jax, name), arrays)
    assert_matches_reference(
        *(name, arrays, tolerance("float32", rule="rule" in name)),
        implementation=implementation,
        cotangents=[with_nan(PADDING, cotangent)],
        gates=("g", "beta"),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_the_default_kernels_in_16_bits(name):
    arrays = over_tokens(partial(with_nan, PADDING), inputs(name, "bfloat16", (128, 128)))
    arrays["segment_ids"] = SEGMENT_IDS
    assert_matches_reference(
        name, arrays, tolerance("bfloat16"), implementation=None, gates=("g", "beta")
    )


@pytest.mark.parametrize("name", NAMES)
def test_nan_in_a_sequence_reaches_no_other(name, implementation):
    spoiled, op = np.zeros_like(PADDING), getattr(q7x2_jax, name)
    spoiled[0, 9] = spoiled[1, :40] = True
    arrays = inputs(name) | {"segment_ids": SEGMENT_IDS}
    run = partial(
        with_gradients, op, cotangents=cotangents_for(op, arrays), implementation=implementation
    )
    (clean,), _ = run(arrays)
    (out,), _ = run(arrays | over_tokens(partial(with_nan, spoiled), inputs(name)))
    np.testing.assert_array_equal(out, with_nan(spoiled, np.asarray(clean)))


def test_every_token_may_be_a_sequence_and_ids_may_need_64_bits():
    arrays = inputs("causal_conv1d")
    ids = np.broadcast_to(np.arange(1, PADDING.shape[1] + 1) << 32, PADDING.shape)
    y, _ = q7x2_jax.causal_conv1d(**arrays, segment_ids=ids, activation=None)
    assert_close(y, arrays["x"] * arrays["weight"][:, -1] + arrays["bias"], 1e-6)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_rows_on_a_mesh_stay_on_their_devices(kind):
    def run(arrays):
        return q7x2_jax.chunk_gated_delta_rule(**arrays)[0]

    arrays = inputs("chunk_gated_delta_rule") | {"segment_ids": SEGMENT_IDS}
    wanted = q7x2_jax.reference.chunk_gated_delta_rule(**arrays)[0]
    with jax.set_mesh(make_mesh(kind, data=2)):
        arrays = jax.device_put(arrays, P("data"))
        compiled = compile_quickly(run, arrays)
        assert_close(compiled(arrays), wanted, 1e-4)
    assert not traffic(compiled)


def test_no_state_is_held_for_each_possible_sequence():
    arrays = inputs("chunk_gated_delta_rule", "bfloat16", (128, 128))

    def loss(arrays, ids):
        return q7x2_jax.chunk_gated_delta_rule(**arrays, segment_ids=ids)[0].sum()

    text = lower_for_cuda(jax.grad(loss), arrays, SEGMENT_IDS)
    assert "x128x128x" in text
    assert f"{SEGMENT_IDS.size}x2x128x128x" not in text


def state_for(name, rows=2):
    shape = (3, 8) if name == "causal_conv1d" else (2, 16, 16)
    return normal(np.random.default_rng(2), rows, *shape)


@pytest.mark.parametrize("name", NAMES[1:])
def test_the_definition_gives_a_state_to_the_first_sequence_and_takes_the_lasts(name):
    arrays, definition = (
        inputs(name),
        partial(getattr(q7x2_jax.reference, name), output_final_state=True),
    )
    state, spans = state_for(name), [x for row, x in segments_of(SEGMENT_IDS) if row == 0]
    out, final = definition(**arrays, segment_ids=SEGMENT_IDS, initial_state=state)

    def alone(span, state):
        return definition(**over_tokens(lambda x: x[:, span], arrays), initial_state=state)

    assert_close(out[0, spans[0]], alone(spans[0], state)[0][0], 1e-5)
    assert_close(out[0, spans[1]], alone(spans[1], None)[0][0], 1e-5)
    assert_close(final[0], alone(spans[-1], None)[1][0], 1e-5)


ONE_OR_NONE = np.stack([np.repeat([0, 4, 0], [5, 70, 9]), np.zeros(84, int)])
TWO_OR_FULL = np.stack([np.repeat([1, 2], [1, 83]), np.ones(84, int)])


@pytest.mark.parametrize("name", [NAMES[0], NAMES[2]])
@pytest.mark.parametrize("ids", [SEGMENT_IDS, ONE_OR_NONE, TWO_OR_FULL], ids=["many", "1", "2"])
def test_states(name, ids, implementation):
    arrays = over_tokens(partial(with_nan, ids == 0), inputs(name))
    assert_matches_reference(
        name,
        arrays | {"segment_ids": np.int32(ids), "initial_state": state_for(name)},
        tolerance("float32", rule="rule" in name),
        implementation=implementation,
        gates=("g", "beta"),
        output_final_state=True,
    )


@pytest.mark.parametrize("name", NAMES[1:])
@pytest.mark.parametrize(
    ("length", "has_state", "keeps"),
    [(0, True, True), (1, True, True), (9, True, False), (9, False, True)],
)
def test_few_tokens_and_one_state_alone(name, length, has_state, keeps):
    arrays = over_tokens(lambda x: x[:, :length], inputs(name) | {"segment_ids": SEGMENT_IDS})
    arrays |= {"initial_state": state_for(name) if has_state else None}
    got, wanted = (
        jax.jit(partial(getattr(x, name), output_final_state=keeps))(**arrays)
        for x in (q7x2_jax, q7x2_jax.reference)
    )
    jax.tree.map(partial(assert_close, bound=1e-5), got, wanted)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("module", [q7x2_jax, q7x2_jax.reference])
def test_pools_and_offsets_are_refused(module, name):
    call = partial(getattr(module, name), **inputs(name), segment_ids=SEGMENT_IDS)
    for key, value in {"state_indices": np.arange(2), "cu_seqlens": np.eye(2, 1, 2, int)}.items():
        with pytest.raises(ValueError, match=f"segment_ids and {key} cannot both be given"):
            call(**{key: value}, initial_state=state_for(name))


@pytest.mark.parametrize("name", NAMES)
def test_bad_ids_are_refused(name):
    call = partial(getattr(q7x2_jax, name), **inputs(name))
    with pytest.raises(TypeError, match="segment_ids must have an integer dtype, got bool"):
        call(segment_ids=PADDING)
    with pytest.raises(ValueError, match=r"segment_ids must have shape \[B=2, T=84\], got \[84\]"):
        call(segment_ids=SEGMENT_IDS[0])
