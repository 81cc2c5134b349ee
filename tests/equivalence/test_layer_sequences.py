"""Both frameworks' layers on prefix trees, and on segment ids with a cache."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import torch_bridge
from q7x2_jax import nn
from tests.support import as_numpy, assert_close, normal
from tests.support.models import HIDDEN, OUTPUTS, SIZES, remember
from tests.support.rule import SEGMENT_IDS, segments_of
from tests.support.trees import paths_of

X = normal(np.random.default_rng(0), *SEGMENT_IDS.shape, HIDDEN)
TREE = {
    "cu_seqlens": np.int32([[0, 30, 30, 31, 60, 80], [3, 3, 5, 70, 71, 84]]),
    "parents": np.int32([[-1, 0, 1, 0, 2], [-1, 0, 1, -1, 1]]),
}
KINDS = {"GatedDeltaNet": SIZES, "KimiDeltaAttention": {"num_heads": 2, "head_dim": 16}}


@pytest.fixture(params=[(x, y) for x in ("flax", "torch") for y in KINDS], ids="-".join)
def layer(request, device):
    """A function of NumPy arrays, which takes and gives the cache as a list of them."""
    framework, kind = request.param
    if framework == "flax":
        own = getattr(nn, kind)(HIDDEN, **KINDS[kind], rngs=nnx.Rngs(0))
        own.dt_bias[...] -= 3
        run, convert = jax.jit(own.__call__), np.asarray
    else:
        torch.manual_seed(0)
        own = getattr(torch_bridge.nn, kind)(HIDDEN, **KINDS[kind], device=device)
        remember(own)
        run, convert = torch.no_grad()(own), lambda x: torch.tensor(x, device=device)

    def call(x, cache=None, **rows):
        empty = own.init_cache(len(x))
        cache = empty if cache is None else empty._make(map(convert, cache))
        y, cache = run(convert(x), cache=cache, **jax.tree.map(convert, rows))
        return [as_numpy(x).astype(np.float32) for x in (y, *cache)]

    return call


def alone(layer, row, places, cache):
    """The results for those tokens of a row, as `layer` gives them."""
    x, bounds = np.zeros_like(X), np.int32([[0, len(places)]] * 2)
    x[:, : len(places)] = X[row, places]
    y, *cache = layer(x, cache, cu_seqlens=bounds)
    return y[row, : len(places)], *(x[row] for x in cache)


def test_each_path_of_a_tree_goes_on_from_its_roots_cache(layer):
    _, *cache = layer(X, cu_seqlens=np.int32([[0, 9]] * 2))
    y, *after = layer(X, [x.repeat(5, axis=0) for x in cache], **TREE)
    for number, (row, _, path) in enumerate(paths_of(**TREE)):
        found = y[row, path], *(x[number] for x in after)
        for got, wanted in zip(found, alone(layer, row, path, cache), strict=True):
            assert_close(got, wanted, OUTPUTS)


def test_a_cache_goes_to_the_first_segment_and_comes_from_the_last(layer):
    _, *cache = layer(X, cu_seqlens=np.int32([[0, 9]] * 2))
    (y, *after), last = layer(X, cache, segment_ids=SEGMENT_IDS), {}
    for row, span in segments_of(SEGMENT_IDS):
        places = np.arange(span.start, span.stop)
        wanted, *last[row] = alone(layer, row, places, None if row in last else cache)
        assert_close(y[row, span], wanted, OUTPUTS)
    for index, x in enumerate(after):
        assert_close(x, np.stack([own[index] for own in last.values()]), OUTPUTS)
    _, *stepped = layer(X[:, :1], after, segment_ids=np.int32([[0], [5]]))
    for x, before in zip(stepped, after, strict=True):
        assert (x[0] == before[0]).all() and (x[1] != before[1]).any()


def test_a_tree_goes_with_offsets_and_no_pool(layer):
    with pytest.raises(ValueError, match="parents needs cu_seqlens"):
        layer(X, parents=TREE["parents"])
    with pytest.raises(ValueError, match="parents and state_indices cannot both be given"):
        layer(X, **TREE, state_indices=np.arange(10))
