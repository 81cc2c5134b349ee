"""`parents` in the chunked rule and the convolution."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from jax import P

import q7x2_jax
from tests.support import (
    HAS_GPU,
    assert_close,
    assert_matches_reference,
    cotangents_for,
    exact_with_gradients,
    lower_for_cuda,
    normal,
    tolerance,
    with_gradients,
)
from tests.support.meshes import compile_quickly, make_mesh, traffic
from tests.support.rule import channel_inputs, raw_inputs, rule_inputs
from tests.support.strategies import examples
from tests.support.trees import LENGTH, TREES, path_by_path, paths_of, trees

RULE, CONV = "chunk_gated_delta_rule", "causal_conv1d"
KINDS = {"head gate": RULE, "channel gate": RULE, "convolution": CONV}
# With chunks of 16, the kernels cut these rows into nodes.
OPTIONS = {RULE: {"chunk_size": 16, "output_final_state": True}, CONV: {"output_final_state": True}}
FORK = TREES["empty and short parents, several roots, no depth-first order"]
each_kind = pytest.mark.parametrize("kind", KINDS)


def inputs(kind, tree, length=LENGTH, dtype="float32", sizes=(16, 8), **options):
    offsets, rng = tree["cu_seqlens"], np.random.default_rng(0)
    if kind != "convolution":
        make = rule_inputs if kind == "head gate" else channel_inputs
        arrays = make(len(offsets), length, (1, 2), sizes, dtype, offsets=offsets, **options)
        arrays["g"][:, :, 0] /= 64  # One head remembers whole paths, and the other forgets.
        arrays["g"][:, :, 1] *= 8
        return arrays | tree
    arrays = {"x": normal(rng, len(offsets), length, 8, dtype=dtype), "weight": normal(rng, 8, 4)}
    if options.get("state", True):
        arrays["initial_state"] = normal(rng, tree["parents"].size, 3, 8)
    return arrays | tree


def check(kind, arrays, implementation, **options):
    name, dtype = KINDS[kind], arrays.get("x", arrays.get("v")).dtype
    bounds, options = tolerance(dtype, rule=name == RULE), OPTIONS[name] | options
    return assert_matches_reference(
        name, arrays, bounds, implementation=implementation, gates=("g", "beta"), **options
    )


@pytest.mark.parametrize("kind", ["head gate", "convolution"])
@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
def test_the_definition_runs_each_path_alone(kind, tree):
    arrays, options = inputs(kind, tree, sizes=(4, 2)), OPTIONS[KINDS[kind]]
    definition = getattr(q7x2_jax.reference, KINDS[kind])
    cotangents = cotangents_for(definition, arrays, **options)
    found = exact_with_gradients(definition, arrays, cotangents, **options)
    alone = path_by_path(definition, tree, (2, LENGTH))
    tokens = {name: x for name, x in arrays.items() if name not in tree}
    wanted = exact_with_gradients(alone, tokens, cotangents, **options)
    jax.tree.map(partial(assert_close, bound=1e-12), found, wanted)


@each_kind
@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
def test_results_and_gradients(kind, tree, implementation):
    check(kind, inputs(kind, tree), implementation)


@pytest.mark.parametrize("kind", ["head gate", "convolution"])
@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
def test_16_bits_without_states(kind, tree, implementation):
    arrays = inputs(kind, tree, dtype="bfloat16", sizes=(32, 8), state=False)
    check(kind, arrays, implementation, output_final_state=False)


def rule_in_float32(**arguments):
    """The definition copies all sequences' states at each token, which is slow on long rows."""
    narrow = {x: y.astype("float32") for x, y in arguments.items() if getattr(y, "ndim", 0) > 2}
    return q7x2_jax.chunk_gated_delta_rule(**arguments | narrow, implementation="xla")


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize("how", ["triton", pytest.param("mosaic", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
def test_long_rows_with_heads_of_128(kind, how, has_states, tree):
    tree = {"cu_seqlens": tree["cu_seqlens"][:, :81] * 7, "parents": tree["parents"][:, :80]}
    arrays = inputs(kind, tree, 7 * LENGTH, "bfloat16", (128, 128), state=has_states)
    options = {"chunk_size": 64, "definition": rule_in_float32} if "k" in arrays else {}
    check(kind, arrays, how if "k" in arrays else None, output_final_state=has_states, **options)


@each_kind
@examples(12, shrink=False)
@given(tree=trees(2, 7, LENGTH))
@pytest.mark.parametrize("how", ["xla", "triton"])
def test_random_trees(kind, how, tree):
    check(kind, inputs(kind, tree), how)


@pytest.mark.parametrize("how", ["triton", pytest.param("mosaic", marks=pytest.mark.hopper)])
@examples(12, shrink=False)
@given(tree=trees(2, 7, LENGTH))
def test_random_trees_without_states(how, tree):
    sizes, chunk = ((128, 128), 64) if how == "mosaic" else ((32, 8), 16)
    arrays = inputs("head gate", tree, dtype="bfloat16", sizes=sizes, state=False)
    check("head gate", arrays, how, output_final_state=False, chunk_size=chunk)


def test_raw_gates_and_the_other_layout(implementation):
    tree = {"cu_seqlens": np.int32([0, 20, 20, 50, 70]), "parents": np.int32([-1, 0, 1, 0])}
    arrays = raw_inputs(1, 75, sizes=(16, 8), offsets=tree["cu_seqlens"], per_channel=False) | tree
    arrays["initial_state"] = arrays["initial_state"].swapaxes(2, 3)
    assert_matches_reference(
        *(RULE, arrays, tolerance("float32", rule=True)),
        implementation=implementation,
        gates=("g", "beta", "a_log", "dt_bias"),
        state_layout="vk",
        output_final_state=True,
        normalize_qk=True,
    )


def run(kind, arrays, implementation):
    op, options = getattr(q7x2_jax, KINDS[kind]), OPTIONS[KINDS[kind]]
    cotangents = cotangents_for(op, inputs(kind, FORK), **options)
    return with_gradients(op, arrays, cotangents, implementation=implementation, **options)


@each_kind
def test_nan_reaches_only_descendants_and_only_roots_read_a_state(kind, implementation):
    arrays, (start, end) = inputs(kind, FORK), FORK["cu_seqlens"][0, 5:7]
    (clean, clean_final), _ = run(kind, arrays, implementation)
    for x in arrays.values():
        if x.shape[:2] == (2, LENGTH):
            x[0, start:end] = x[1, :330] = np.nan
    arrays["initial_state"][FORK["parents"].ravel() >= 0] = np.nan
    (out, final), gradients = run(kind, arrays, implementation)
    is_heir = np.array([row == 0 and start in path for row, _, path in paths_of(**FORK)])
    is_spared = np.ones((2, LENGTH), bool)
    for number in np.flatnonzero(is_heir):
        is_spared[0, slice(*FORK["cu_seqlens"][0, number : number + 2])] = False
    assert is_heir.sum() == 2 and np.isnan(out[0, FORK["cu_seqlens"][0, 7]]).all()
    np.testing.assert_array_equal(out[is_spared], clean[is_spared])
    np.testing.assert_array_equal(final[~is_heir], clean_final[~is_heir])
    assert np.isfinite(gradients.get("v", gradients.get("x"))[1]).all()


@pytest.mark.parametrize("kind", ["head gate", "channel gate"])
@pytest.mark.parametrize("how", ["triton", pytest.param("mosaic", marks=pytest.mark.hopper)])
def test_what_spoils_a_link_of_a_chain_spares_the_links_before_it(kind, how):
    """Without states, the kernels take a chain as one sequence."""
    tree = {"cu_seqlens": np.int32([[0, 5, 5, 9, 100]]), "parents": np.int32([[-1, 0, 1, 2]])}
    clean = inputs(kind, tree, 100, "bfloat16", (128, 128), state=False)
    rule = jax.jit(partial(q7x2_jax.chunk_gated_delta_rule, implementation=how))
    wanted, _ = rule(**clean)
    faults = [*((x, np.nan) for x in ("k", "v", "g", "beta")), ("v", np.inf), ("g", 9.0)]
    for (name, value), (start, place) in itertools.product(faults, [(5, 8), (9, 63)]):
        spoiled = clean[name].copy()
        spoiled[0, place, -1] = value
        out, _ = rule(**clean | {name: spoiled})
        assert not np.isfinite(out[0, place:, -1]).any()
        assert_close(out[0, :start], wanted[0, :start], 5e-3)


@each_kind
@pytest.mark.parametrize("parent", [3, 8, -2, 2**31 - 1, -(2**31)])
def test_a_traced_parent_that_is_not_earlier_spoils_its_row(kind, parent, implementation):
    arrays, parents = inputs(kind, FORK), FORK["parents"].copy()
    parents[1, 3] = parent
    results = (run(kind, arrays | x, implementation) for x in ({"parents": parents}, {}))
    for (path, got), wanted in zip(
        jax.tree.leaves_with_path(next(results)), jax.tree.leaves(next(results)), strict=True
    ):
        if "weight" not in str(path):
            (own, spoiled), (good, _) = np.split(got, 2), np.split(wanted, 2)
            assert np.isnan(spoiled).all(), path
            # On a GPU, XLA adds up the children's gradients in any order.
            assert_close(own, good, 1e-6 * (HAS_GPU and implementation == "xla"))


@pytest.mark.parametrize("kind", ["head gate", "convolution"])
def test_bad_trees_raise(kind):
    tree = {"cu_seqlens": np.int32([[0, 2, 4]]), "parents": np.int32([[-1, 0]])}
    call = partial(getattr(q7x2_jax, KINDS[kind]), **inputs(kind, tree, 4))
    for changes, error, message in [
        ({"parents": np.int32([-1, 1])}, ValueError, "earlier in the row.* got 1 for sequence 1"),
        ({"parents": np.int32([-2, 0])}, ValueError, "got -2 for sequence 0"),
        ({"parents": np.int32([-1])}, ValueError, r"parents must have shape \[N=2\], got \[1\]"),
        ({"parents": np.float32([-1, 0])}, TypeError, "parents must have an integer dtype"),
        ({"parents": [-1, 0]}, TypeError, "parents must be an array, got list"),
        ({"cu_seqlens": None}, ValueError, "parents needs cu_seqlens"),
        ({"state_indices": np.int32([0, 1])}, ValueError, "parents and state_indices cannot both"),
    ]:
        with pytest.raises(error, match=message):
            call(**changes)


def test_rows_on_a_mesh_stay_on_their_devices():
    def mix(arrays):
        return q7x2_jax.chunk_gated_delta_rule(**arrays)[0]

    arrays = inputs("head gate", FORK, state=False)
    wanted = mix(arrays)
    with jax.set_mesh(make_mesh("Explicit", data=2)):
        arrays = jax.device_put(arrays, P("data"))
        compiled = compile_quickly(mix, arrays)
        assert_close(compiled(arrays), wanted, 1e-5)
    assert not traffic(compiled)


@each_kind
def test_a_gpu_gets_only_kernels_and_no_loop_that_the_host_would_wait_for(kind):
    def loss(floats, tree):
        return getattr(q7x2_jax, KINDS[kind])(**floats, **tree)[0].sum()

    arrays = inputs(kind, FORK, dtype="bfloat16", sizes=(128, 128), state=False)
    text = lower_for_cuda(jax.grad(loss), {x: arrays[x] for x in arrays.keys() - FORK}, FORK)
    assert "custom_call" in text and "stablehlo.while" not in text
