"""On a prefix tree, the model gives each path what it gives it in a row of its own."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from q7x2_jax import pack_prefixes
from tests.support import assert_close, normal
from tests.support.causal_lm import (
    IDS,
    KIMI,
    LENGTH,
    MASK,
    MIXED,
    OLMO,
    SEGMENTS,
    make_model,
    named_leaves,
)
from tests.support.strategies import examples
from tests.support.trees import paths_of, trees

FORKED = IDS.copy()
FORKED[1, 9:15], FORKED[2, :3], FORKED[3, 0] = FORKED[0, :6], FORKED[0, :3], FORKED[0, 0]
WEIGHTS = normal(np.random.default_rng(0), *IDS.shape)


def rows_of(tree):
    return {"cu_seqlens": tree.cu_seqlens, "parents": tree.parents}


@pytest.mark.parametrize("config", [MIXED, KIMI, OLMO], ids=["qwen", "kimi", "olmo"])
def test_scores_and_their_gradients_equal_the_plain_batchs(config):
    def results(scores):
        def weighted(model):
            found = scores(model)
            return (found * WEIGHTS).sum(), found

        return named_leaves(jax.jit(jax.grad(weighted, has_aux=True))(make_model(config)))

    tree = pack_prefixes(FORKED, MASK)
    assert tree.cu_seqlens[-1] == MASK.sum() - 10
    found = results(lambda x: x.log_probs(tree.input_ids, **rows_of(tree))[0][tree.index])
    for name, wanted in results(lambda x: x.log_probs(FORKED, attention_mask=MASK)).items():
        assert_close(found[name], wanted, 1e-3, name)


@examples(15)
@given(tree=trees(len(IDS), 6, LENGTH))
def test_random_trees_in_any_order(tree):
    model, places = make_model(), np.arange(LENGTH)
    real = (tree["cu_seqlens"][:, :1] <= places) & (places < tree["cu_seqlens"][:, -1:])
    ids = np.where(real, IDS, -100)
    logits, scores = jax.device_get((model(ids, **tree)[0], model.log_probs(ids, **tree)))
    assert not logits[~real].any() and not scores[~real].any()
    predicted = set()
    for row, _, path in paths_of(**tree):
        alone = np.zeros_like(IDS)
        alone[0, : len(path)] = IDS[row, path]
        assert_close(logits[row, path], np.asarray(model(alone)[0])[0, : len(path)], 1e-4)
        assert_close(scores[row, path], np.asarray(model.log_probs(alone))[0, : len(path)], 1e-4)
        predicted |= {(row, x) for x in path[1:]}
    assert_close(model.loss(ids, **tree), -scores.sum() / max(len(predicted), 1), 1e-5)


def test_offsets_alone_are_packed_rows():
    offsets, model = np.int32([[2, 11, 11, 20]] * 4), make_model()
    ids = np.broadcast_to(np.repeat([0, 1, 2, 0], [2, 9, 9, 4]), IDS.shape)
    assert_close(model(IDS, cu_seqlens=offsets)[0], model(IDS, segment_ids=ids)[0], 1e-5)


OFFSETS, PARENTS = np.int32([[0, 5, 5, 9, 15, 20, 24]] * 4), np.int32([[-1, 0, 1, 0, 2, -1]] * 4)


def test_traced_trees_without_a_meaning_give_nan_in_their_rows():
    model, offsets, parents = make_model(), OFFSETS.copy(), PARENTS.copy()
    offsets[0, 2], parents[2, 3] = 3, 3
    run = jax.jit(lambda offsets, parents: model(IDS, cu_seqlens=offsets, parents=parents)[0])
    logits = np.asarray(run(offsets, parents))
    assert np.isnan(logits[::2]).all()
    assert_close(logits[1::2], np.asarray(run(OFFSETS, PARENTS))[1::2], 1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seqlens": None}, "parents needs cu_seqlens"),
        ({"parents": PARENTS + 1}, "earlier in the row.* got 0 for sequence 0"),
        ({"parents": PARENTS[0]}, r"parents must have shape \[B=4, N=6\]"),
        ({"cu_seqlens": OFFSETS + 1}, "cu_seqlens must lie between 0 and T=24, got 25"),
        ({"cu_seqlens": OFFSETS[:, :1], "parents": None}, "at least one sequence"),
        ({"attention_mask": MASK}, "attention_mask and cu_seqlens cannot both"),
        ({"segment_ids": SEGMENTS}, "segment_ids and cu_seqlens cannot both"),
        ({"cache": True}, "cu_seqlens and cache cannot both"),
    ],
)
def test_bad_trees_raise(changes, message):
    model = make_model()
    changes = changes | ({"cache": model.init_cache(4, LENGTH)} if "cache" in changes else {})
    with pytest.raises(ValueError, match=message):
        model(IDS, **{"cu_seqlens": OFFSETS, "parents": PARENTS} | changes)


@examples(100)
@given(
    arrays(np.int64, st.tuples(st.integers(0, 9), st.integers(0, 7)), elements=st.integers(0, 2))
)
def test_packing_keeps_each_prefix_once(ids):
    """0 stands for padding."""
    tree, rows = pack_prefixes(ids, ids != 0), [x[x != 0] for x in ids]
    prefixes = {tuple(x[:end]) for x in rows for end in range(1, len(x) + 1)}
    assert tree.cu_seqlens[-1] == len(prefixes) and tree.parents.shape == (2 * len(ids),)
    paths = [path for _, _, path in paths_of(tree.cu_seqlens[None], tree.parents[None])]
    for row, real, index in zip(rows, ids != 0, tree.index, strict=True):
        assert tree.input_ids[0, index[real]].tolist() == row.tolist() and not index[~real].any()
        assert any(path[: len(row)] == index[real].tolist() for path in paths)


def test_packed_rows_have_few_lengths():
    lengths = {n: pack_prefixes(np.ones((1, n), int)).input_ids.size for n in range(4096, 8193, 64)}
    assert sorted({*lengths.values()}) == [4096, 5120, 6144, 7168, 8192]
    assert all(n <= padded < 1.25 * n for n, padded in lengths.items())


def test_bad_batches_are_not_packed():
    with pytest.raises(TypeError, match="input_ids must have an integer dtype"):
        pack_prefixes(IDS / 2)
    with pytest.raises(ValueError, match=r"attention_mask must have shape \[B=4, T=24\]"):
        pack_prefixes(IDS, MASK[:, 1:])
    with pytest.raises(ValueError, match="attention_mask must hold only 0 and 1"):
        pack_prefixes(IDS, SEGMENTS)
