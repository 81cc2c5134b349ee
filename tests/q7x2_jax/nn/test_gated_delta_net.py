"""The Flax layer's ways of running give what one pass over each sequence gives."""

import itertools
import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from q7x2_jax.nn import GatedDeltaNet
from tests.support import TRITON_CALL, assert_close, lower_for_cuda, normal
from tests.support.rule import SEGMENT_IDS, segments_of

SIZES = {"num_k_heads": 2, "num_v_heads": 4, "head_k_dim": 16, "head_v_dim": 8}
LENGTH = 72
X, COTANGENT = normal(np.random.default_rng(0), 2, 3, LENGTH, 24)
POSITIONS = np.arange(LENGTH)


@pytest.fixture(autouse=True)
def float32_matmuls():
    with jax.default_matmul_precision("float32"):
        yield


@cache
def make_layer(**options):
    """A layer that remembers for many tokens. Its sigmoid gate is half open on padding."""
    rng, options = np.random.default_rng(1), {"gate_activation": "sigmoid"} | options
    layer = nnx.eval_shape(lambda: GatedDeltaNet(24, **SIZES, **options, rngs=nnx.Rngs(0)))
    layer = jax.tree.map(lambda x: normal(rng, *x.shape, dtype=x.dtype, scale=0.3), layer)
    layer.dt_bias[...] -= 6
    return layer


@jax.jit
def run(layer, x, **arguments):
    y, cache = layer(x, **arguments)
    return y, cache


def spans_mask(spans, length=LENGTH):
    return np.array(
        [(start <= POSITIONS[:length]) & (POSITIONS[:length] < end) for start, end in spans]
    )


def alone(tokens):
    """The outputs for one sequence by itself, and its cache.

    The outputs are those of a plain pass, in which later tokens change nothing. The cache comes
    from decoding. So neither needs a program for each length.
    """
    layer, x = make_layer(), np.zeros_like(X)
    x[0, : len(tokens)] = tokens
    state = layer.init_cache(3)
    for t in range(len(tokens)):
        _, state = run(layer, x[:, t : t + 1], cache=state)
    return np.asarray(run(layer, x)[0])[0, : len(tokens)], row_of(state, 0)


def row_of(state, row):
    return [np.asarray(x)[row] for x in state]


def assert_as_if_alone(tokens, y, state):
    wanted, wanted_state = alone(tokens)
    assert_close(y, wanted, 1e-4, "y")
    for got, wanted in zip(state, wanted_state, strict=True):
        assert_close(got, wanted, 1e-4, "cache")


def test_prefill_in_pieces_then_decoding_equals_one_pass(implementation):
    layer = make_layer(implementation=implementation)
    state, outputs = layer.init_cache(3), []
    for piece in np.split(X, [1, 2, 36, 70, 71], axis=1):
        y, state = run(layer, piece, cache=state)
        outputs.append(y)
    y = np.concatenate(outputs, axis=1)
    for row in range(3):
        assert_as_if_alone(X[row], y[row], row_of(state, row))


@pytest.mark.parametrize(("length", "form"), [(8, "recurrent"), (9, "chunk")])
def test_without_a_cache_the_length_decides_the_rules_form_as_in_torch(length, form):
    program = str(jax.make_jaxpr(lambda x: make_layer()(x)[0])(X[:, :length]))
    assert set(re.findall(r"q7x2_(\w+)_gated_delta_rule", program)) == {form}


def test_no_tokens_leave_the_cache_as_it_was():
    layer = make_layer()
    _, before = run(layer, X[:, :1], cache=layer.init_cache(3))
    y, after = run(layer, X[:, :0], cache=before, attention_mask=np.ones((3, 1), bool))
    assert y.shape == (3, 0, 24)
    jax.tree.map(np.testing.assert_array_equal, after, before)


def test_padded_rows_equal_rows_run_alone_on_first_and_later_calls():
    layer = make_layer()
    calls = [
        spans_mask([(9, 34), (33, 34), (0, 0)], 34),
        spans_mask([(5, 20), (0, 2), (30, 34)], 34),
        spans_mask([(0, 1), (0, 0), (0, 1)], 1),
        spans_mask([(0, 0), (0, 1), (0, 1)], 1),
    ]
    mask = np.concatenate(calls, axis=1)
    x = np.where(mask[..., None], X[:, :70], np.nan)
    state, outputs = layer.init_cache(3), []
    for start, end in itertools.pairwise([0, 34, 68, 69, 70]):
        # Only the last columns count, whatever those of earlier calls hold.
        so_far = np.pad(mask[:, :end], ((0, 0), (70 - end, 0)))
        y, state = run(layer, x[:, start:end], attention_mask=so_far, cache=state)
        outputs.append(y)
    y = np.concatenate(outputs, axis=1)
    np.testing.assert_array_equal(y[~mask], 0)
    for row, real in enumerate(mask):
        assert_as_if_alone(x[row, real], y[row, real], row_of(state, row))


def test_holes_are_skipped():
    layer, mask = make_layer(), np.random.default_rng(2).random((3, 70)) < 0.7
    real = mask[:, -34:]
    x = np.where(real[..., None], X[:, :34], np.nan)
    y, state = run(layer, x, attention_mask=mask, cache=layer.init_cache(3))
    np.testing.assert_array_equal(np.asarray(y)[~real], 0)
    for row, kept in enumerate(real):
        assert_as_if_alone(x[row, kept], np.asarray(y)[row, kept], row_of(state, row))


@pytest.mark.parametrize(
    ("name", "rows", "is_refused"),
    [
        ("attention_mask", [[0] * 34, [-np.inf] * 4 + [0] * 30, [1] * 34], [True, True, False]),
        ("attention_mask", [[1] * 20 + [2] * 14, [1] * 34, [1] * 34], [True, False, False]),
        ("attention_mask", [[0.0] * 34] * 3, [True, True, True]),
        (
            "cu_seqlens",
            [[0, 12, 24, 0, 0], [0, 34, 34, 34, 34], [0, 9, 9, 9, 35]],
            [True, False, True],
        ),
    ],
)
def test_traced_values_without_a_meaning_give_nan_in_their_rows(name, rows, is_refused):
    y, _ = run(make_layer(), X[:, :34], **{name: np.array(rows)})
    is_refused = np.array(is_refused)
    assert np.isnan(y[is_refused]).all()
    assert_close(y[~is_refused], run(make_layer(), X)[0][~is_refused, :34], 1e-4)


@pytest.mark.parametrize("name", ["attention_mask", "cu_seqlens"])
def test_a_nan_cotangent_at_padding_reaches_no_gradient(name):
    spans = np.array([(9, 34), (0, 20), (0, 0)])
    real = spans_mask(spans, 34)
    padding = {name: real if name == "attention_mask" else spans}

    @jax.jit
    def gradients(layer, at_padding):
        _, pull_back = jax.vjp(lambda layer, x: layer(x, **padding)[0], layer, X[:, :34])
        return pull_back(jnp.where(real[..., None], COTANGENT[:, :34], at_padding))

    got, wanted = (gradients(make_layer(), x) for x in (np.nan, 0.0))
    jax.tree.map(np.testing.assert_array_equal, got, wanted)


def test_packed_sequences_equal_separate_ones_and_then_decode():
    layer = make_layer()
    offsets = np.array([2, 40, 40, 42, 70])
    real = spans_mask([(2, 70)])
    x = np.where(real[..., None], X[:1], np.nan)
    y, state = run(layer, x, cu_seqlens=offsets, cache=layer.init_cache(4))
    last, state = run(layer, X[1:2, :4], cu_seqlens=np.arange(5), cache=state)
    y, last = np.asarray(y), np.asarray(last)
    np.testing.assert_array_equal(y[~real], 0)
    for i, (start, end) in enumerate(itertools.pairwise(offsets)):
        tokens = np.concatenate([x[0, start:end], X[1, i : i + 1]])
        outputs = np.concatenate([y[0, start:end], last[0, i : i + 1]])
        assert_as_if_alone(tokens, outputs, row_of(state, i))


@jax.jit
def gradients(layer, x, cotangent, **arguments):
    return jax.vjp(lambda layer, x: layer(x, **arguments)[0], layer, x)[1](cotangent)


@pytest.mark.parametrize("by", ["attention_mask", "cu_seqlens"])
def test_padding_that_holds_nan_changes_no_gradient(by):
    spans = np.array([(7, 72), (0, 30), (20, 22)])
    mask = spans_mask(spans)
    padding = {"attention_mask": mask[:, None, None].astype(np.int32), "cu_seqlens": spans}[by]
    x = np.where(mask[..., None], X, np.nan)
    got, dx = gradients(make_layer(), x, COTANGENT, **{by: padding})

    def to_the_front(x):
        rows = np.where(mask[..., None], x, 0)
        return np.stack(
            [np.roll(row, -start, 0) for row, (start, _) in zip(rows, spans, strict=True)]
        )

    wanted, wanted_dx = gradients(make_layer(), to_the_front(X), to_the_front(COTANGENT))
    np.testing.assert_array_equal(np.asarray(dx)[~mask], 0)
    assert_close(to_the_front(dx), wanted_dx, 1e-3, "dx")
    jax.tree.map(partial(assert_close, bound=1e-3), got, wanted)


@pytest.mark.parametrize(
    ("options", "given", "wanted"),
    [
        ({}, "bfloat16", "float32"),
        ({"dtype": "bfloat16"}, "float32", "bfloat16"),
        ({"param_dtype": "float16"}, "float16", "float16"),
        ({"param_dtype": "bfloat16"}, "float32", "float32"),
    ],
)
def test_dtypes_and_a_cache_that_scan_can_carry(options, given, wanted):
    layer = make_layer(**options)

    def decode(tokens):
        return jax.lax.scan(
            lambda state, x: layer(x, cache=state)[::-1], layer.init_cache(3), tokens
        )

    state, y = jax.eval_shape(decode, jax.ShapeDtypeStruct((5, 3, 1, 24), given))
    assert y.dtype == wanted
    assert state.recurrent.dtype == "float32"
    assert jnp.promote_types(state.conv.dtype, wanted) == state.conv.dtype


def equations(jaxpr):
    for equation in jaxpr.eqns:
        inner = [getattr(x, "jaxpr", x) for x in equation.params.values() if hasattr(x, "eqns")]
        yield from itertools.chain(*map(equations, inner)) if inner else [equation]


def test_a_training_step_has_no_copy_of_an_activation_and_none_in_float32():
    x = X.astype(jnp.bfloat16)
    jaxpr = jax.make_jaxpr(gradients)(make_layer(dtype="bfloat16"), x, x)
    made = [
        (equation.primitive.name, result.aval)
        for equation in equations(jaxpr)
        for result in equation.outvars
        if LENGTH in result.aval.shape and result.aval.size >= x.size
    ]
    assert {str(aval.dtype) for _, aval in made} == {"bfloat16"}
    plain = {name for name, _ in made if not name.startswith("q7x2_")}
    # A barrier moves nothing. Without it, XLA would add copies of its own.
    assert plain == {"dot_general", "reshape", "add_any", "optimization_barrier"}


def ops_of(layer, x, **arguments):
    """The implementation that a call asks of each op."""
    jaxpr = jax.make_jaxpr(lambda x: layer(x, **arguments))(x)
    calls = [equation.params["call"] for equation in equations(jaxpr) if "call" in equation.params]
    return {call.op.name: call.implementation for call in calls}


@pytest.mark.parametrize("name", ["xla", "triton", "mosaic", None])
def test_which_ops_run_and_on_what(name):
    layer, other = make_layer(implementation=name), None if name == "mosaic" else name
    shared = dict.fromkeys(["causal_conv1d", "fused_gdn_gating", "gated_rmsnorm"], other)
    chunked = shared | {"chunk_gated_delta_rule": name}
    assert ops_of(layer, X, cache=layer.init_cache(3)) == chunked
    assert ops_of(layer, X[:, :3], cache=layer.init_cache(3)) == {"mixer_step_by_key_head": other}
    # The offsets may be padded, and hold a long prompt.
    one_each = {"cu_seqlens": np.arange(LENGTH + 1), "cache": layer.init_cache(LENGTH)}
    assert ops_of(layer, X[:1], **one_each) == chunked


def test_a_gpu_decodes_in_one_kernel_between_two_for_the_projections():
    layer = make_layer(dtype="bfloat16")
    text = lower_for_cuda(lambda x, cache: layer(x, cache=cache), X[:, :1], layer.init_cache(3))
    assert text.count(TRITON_CALL) == 3 and "dot_general" not in text


def test_segment_ids_give_each_sequence_its_own_results():
    ids = np.concatenate([SEGMENT_IDS[:, :LENGTH], np.zeros((1, LENGTH), np.int32)])
    layer, is_padding = make_layer(), (ids == 0)[..., None]

    @jax.jit
    def both(x, cotangent, **arguments):
        y, pull_back = jax.vjp(lambda layer, x: layer(x, **arguments)[0], layer, x)
        return y, *pull_back(cotangent)

    y, d_layer, dx = both(*np.where(is_padding, np.nan, [X, COTANGENT]), segment_ids=ids)
    wanted_y, wanted_dx, wanted_d_layer = np.zeros_like(X), np.zeros_like(X), []
    for row, span in segments_of(ids):
        single, size = np.zeros((2, *X.shape), np.float32), span.stop - span.start
        single[:, 0, :size] = X[row, span], COTANGENT[row, span]
        own_y, own_d_layer, own_dx = both(*single)
        wanted_y[row, span], wanted_dx[row, span] = own_y[0, :size], own_dx[0, :size]
        wanted_d_layer.append(jax.tree.leaves(own_d_layer))
    assert_close(y, wanted_y, 1e-4)
    assert_close(dx, wanted_dx, 1e-3)
    for got, *parts in zip(jax.tree.leaves(d_layer), *wanted_d_layer, strict=True):
        assert_close(got, sum(parts), 1e-3)


@pytest.mark.parametrize("other", ["attention_mask", "cu_seqlens", "state_indices", "axis_name"])
def test_segment_ids_come_alone(other):
    with pytest.raises(ValueError, match=f"segment_ids and {other} cannot both be given"):
        make_layer()(X, segment_ids=np.ones((3, LENGTH), int), **{other: "given"})
