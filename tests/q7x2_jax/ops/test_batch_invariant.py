"""With `batch_invariant`, a token's bits do not depend on the call that it is in."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import q7x2_jax
from tests.support import HAS_GPU, Tolerance, assert_matches_reference, tolerance
from tests.support.bits import LONGEST, SIZES, differing, hard_sequence
from tests.support.rule import TOKENS, rule_inputs
from tests.support.strategies import examples, positions, seeds

RULE = q7x2_jax.chunk_gated_delta_rule
# Each is slow to compile in the interpreter.
KINDS = [("head", "bfloat16"), ("channel", "bfloat16")]
KINDS += [
    ("head", "float16"),
    ("channel", "float16"),
    ("head", "float32"),
    ("channel", "float32"),
] * HAS_GPU
HOW = ["triton", pytest.param("mosaic", marks=pytest.mark.hopper)]
CHUNK = 64 if HAS_GPU else 16  # So that the default splits a row of `LONGEST` tokens.


@pytest.fixture(scope="module", params=KINDS, ids="-".join)
def kind(request):
    return request.param


@pytest.fixture(scope="module", params=HOW)
def how(request, kind):
    if request.param == "mosaic" and kind[1] == "float32":
        pytest.skip("the Mosaic kernels take 16 bits")
    return request.param


@partial(jax.jit, static_argnames=("how", "invariant"))
def both_passes(tokens, cotangent, offsets, *, how, invariant):
    options = {"implementation": how, "batch_invariant": invariant, "chunk_size": CHUNK}
    out, pull_back = jax.vjp(
        lambda x: RULE(**x, cu_seqlens=offsets, normalize_qk=True, **options)[0], tokens
    )
    return {"out": out} | pull_back(cotangent)[0]


def differences(kind, how, invariant, seed, length, start, before):
    """Of a sequence in a packed batch from itself alone, and from itself with later tokens."""
    run, own = (
        partial(both_passes, how=how, invariant=invariant),
        hard_sequence(*kind, LONGEST, seed),
    )
    whole = run(jax.tree.map(lambda x: x[None], own), own["v"][None], None)

    def in_row(row, shift, size, bounds):
        batch = jax.tree.map(
            lambda *rows: np.stack(rows),
            *(hard_sequence(*kind, size, seed ^ i) for i in range(1, row + 2)),
        )
        for name, x in batch.items():
            x[row, shift : shift + length] = own[name][:length]
        found = run(batch, batch["v"], np.int32([bounds] * (row + 1)))
        return {name: np.asarray(x)[row, shift : shift + length] for name, x in found.items()}

    alone = in_row(0, 0, LONGEST, [0, length])
    packed = in_row(2, start, LONGEST + 150, [before, start, start + length, LONGEST + 150])
    by_batch = sum(differing(alone[name], packed[name]) for name in alone)
    return by_batch, differing(alone["out"], np.asarray(whole["out"])[0, :length])


@examples(8, shrink=False)
@given(seeds, positions(LONGEST).filter(bool), st.integers(0, 150), st.integers(0, 150))
def test_batches_packings_and_later_tokens(kind, how, seed, length, start, before):
    assert differences(kind, how, True, seed, length, start, min(before, start)) == (0, 0)


def test_the_default_has_other_bits(kind, how):
    if kind != KINDS[0] and not HAS_GPU:
        pytest.skip("one kind shows that the test can fail")
    lengths = range(LONGEST - 40, LONGEST, 5)
    assert any(any(differences(kind, how, False, x, x, 77, 3)) for x in lengths)


@partial(jax.jit, static_argnames=("how", "layout"))
def forward(tokens, how, layout, **arguments):
    options = {"implementation": how, "state_layout": layout, "chunk_size": CHUNK}
    return RULE(**tokens, **arguments, **options, batch_invariant=True, output_final_state=True)


def feed(sequences, spans, size, how, layout, **arguments):
    """Packs a span of each sequence into one row. Returns their outputs, and the states."""
    bounds = np.cumsum([2, *(x.stop - x.start for x in spans)])
    row = {
        name: np.full((1, size, *x.shape[1:]), np.nan, x.dtype) for name, x in sequences[0].items()
    }
    for own, span, place in zip(sequences, spans, itertools.pairwise(bounds), strict=True):
        for name, x in row.items():
            x[0, slice(*place)] = own[name][span]
    out, state = forward(row, how, layout, cu_seqlens=np.int32(bounds), **arguments)
    assert not np.asarray(out)[0, bounds[-1] :].any()
    return np.split(np.asarray(out)[0], bounds)[1:-1], state


def whole_outputs(sequences, how):
    return [
        np.asarray(forward(jax.tree.map(lambda x: x[None], x), how, "kv")[0])[0] for x in sequences
    ]


def empty_states(sequence, count, layout):
    shapes = jax.eval_shape(
        lambda: forward(jax.tree.map(lambda x: x[None], sequence), None, layout)
    )
    return np.zeros((count, *shapes[1].shape[1:]), np.float32)


@pytest.mark.parametrize("layout", ["kv", "resumable"])
@pytest.mark.parametrize("has_pool", [False, True])
@examples(4, shrink=False)
@given(seed=seeds, data=st.data())
def test_calls_in_pieces(kind, how, layout, has_pool, seed, data):
    """Plain states at multiples of 64, and resumable ones anywhere."""
    sequences = [hard_sequence(*kind, 320, seed ^ i) for i in range(2)]
    steps = st.sampled_from([0, 64, 128] if layout == "kv" else [0, 1, 1, 2, 61, 63, 64, 130])
    state, done = empty_states(sequences[0], 3 if has_pool else 2, layout), np.zeros(2, int)
    slots, wanted = (
        {"state_indices": np.int32([2, 0])} if has_pool else {},
        whole_outputs(sequences, how),
    )
    for _ in range(8):
        ends = np.minimum(done + np.array([data.draw(steps), data.draw(steps)]), 320)
        spans, done = list(map(slice, done, ends)), ends
        found, state = feed(sequences, spans, 270, how, layout, initial_state=state, **slots)
        assert not any(differing(x, y[z]) for x, y, z in zip(found, wanted, spans, strict=True))


def test_snapshots_and_a_slot_for_each_draft(kind, how):
    sequences = [hard_sequence(*kind, 320, seed) for seed in (1, 2)]
    pool, wanted = (
        empty_states(sequences[0], 9, "resumable") + np.nan,
        whole_outputs(sequences, how),
    )

    def step(first, second, starts, slots, size=270, **snapshots):
        nonlocal pool
        indices = {"start_indices": starts, "state_indices": slots} | snapshots
        indices = {name: np.int32(x) for name, x in indices.items()}
        spans = slice(*first), slice(*second)
        found, pool = feed(sequences, spans, size, how, "resumable", initial_state=pool, **indices)
        assert not any(differing(x, y[z]) for x, y, z in zip(found, wanted, spans, strict=True))

    prefill = partial(step, snapshot_at=[64, 0], snapshot_indices=[-1, -1])
    prefill((0, 62), (0, 5), [-1, -1], [0, 1])
    prefill((62, 260), (5, 5), [0, 1], [0, 2], snapshot_indices=[3, -1])
    # The first sequence goes on from its snapshot, and its drafts cross a multiple of 64.
    step((126, 130), (5, 7), [3, 2], [[4, 5, 3, 6], [2, -1, 7, 8]], size=9)
    for slot, done in (4, 127), (5, 128), (3, 129), (6, 130), (0, 260):
        prefill((done, done + 3), (6, 9), [slot, 2], [7, 8])


def test_padding_rows_and_bad_slots_of_a_resumable_pool():
    sequences = [hard_sequence("head", "bfloat16", 320, seed) for seed in (1, 2)]
    pool, spans = empty_states(sequences[0], 3, "resumable"), [slice(0, 70)] * 2
    run = partial(feed, sequences, spans, 270, "triton", "resumable", initial_state=pool)
    (padding, refused), after = run(state_indices=np.int32([-1, 3]))
    assert not padding.any() and np.isnan(refused.astype(np.float32)).all() and not after.any()


@pytest.mark.parametrize("is_repeated", [False, True])
def test_accuracy(kind, how, is_repeated):
    arrays = jax.tree.map(lambda x: x[None], hard_sequence(*kind, 300))
    bounds = (
        Tolerance(3e-2, 3e-2, 3e-2) if kind[1] != "float32" else tolerance("float32", rule=True)
    )
    if not is_repeated:
        arrays |= {x: rule_inputs(1, 300, (1, 2), SIZES, kind[1])[x] for x in ("k", "beta")}
        bounds = tolerance(kind[1], rule=True)
    options = {"implementation": how, "batch_invariant": True, "output_final_state": True}
    assert_matches_reference(RULE.__name__, arrays, bounds, gates=("g", "beta"), **options)


def test_only_a_call_that_starts_from_nothing_has_a_gradient_beside_resumable_states():
    tokens = jax.tree.map(lambda x: x[None], hard_sequence("head", "bfloat16", 70))
    state = empty_states({x: tokens[x][0] for x in TOKENS}, 1, "resumable")

    def gradient(layout, **state):
        return jax.grad(lambda x: forward(x, None, layout, **state)[0].sum().astype("f"))(tokens)

    assert not any(jax.tree.leaves(jax.tree.map(differing, gradient("resumable"), gradient("kv"))))
    with pytest.raises(NotImplementedError, match="from a resumable state has no gradient"):
        gradient("resumable", initial_state=state)
    empty = jax.tree.map(lambda x: x[:, :0], tokens)
    assert (forward(empty, None, "resumable", initial_state=state + 1)[1] == 1).all()


def test_what_cannot_keep_the_promise_raises():
    tokens = rule_inputs(1, 4, (1, 1), (4, 4), state=False)
    state, resumable = np.zeros((1, 1, 656), np.float32), {"state_layout": "resumable"}
    for changes, error, message in [
        ({"implementation": "xla"}, ValueError, "cannot be batch_invariant"),
        (rule_inputs(1, 4, (1, 1), (257, 4)), ValueError, "up to 256 channels.* batch_invariant"),
        ({"cu_seqlens": np.int32([0, 4]), "parents": np.int32([-1])}, ValueError, "and parents"),
        (resumable | {"batch_invariant": False}, ValueError, "needs batch_invariant=True"),
        (resumable | {"initial_state": state[..., :16]}, ValueError, r"Hv=1, R=656\]"),
        (resumable | {"initial_state": np.float16(state)}, TypeError, "must be float32"),
        (resumable | {"state_indices": np.zeros((1, 65), int)}, ValueError, "at most 64 columns"),
    ]:
        with pytest.raises(error, match=message):
            RULE(**tokens | {"batch_invariant": True} | changes)
