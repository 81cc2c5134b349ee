"""Parametric attention against thinc's `ParametricAttention_v2`."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import q7x2_jax
import torch_bridge
from tests.support import assert_close, normal, with_gradients

thinc = pytest.importorskip("thinc.api")

RNG, WIDTH = np.random.default_rng(0), 24
LENGTHS = np.int32([5, 1, 0, 70, 14])
X, COTANGENT = (normal(RNG, LENGTHS.sum(), WIDTH) for _ in range(2))
QUERY, WEIGHT = normal(RNG, WIDTH, scale=0.3), normal(RNG, WIDTH, WIDTH, scale=0.3)

either_keys = pytest.mark.parametrize("transformed", [False, True])


def theirs(transformed, query=QUERY, *, pooled=False):
    """The result, and the gradients of x, the query and the key transform's weight."""
    linear = thinc.Linear(WIDTH, WIDTH) if transformed else None
    layer = thinc.ParametricAttention_v2(key_transform=linear)
    rows = thinc.Ragged(X.copy(), LENGTHS)
    layer.initialize(rows)
    layer.set_param("Q", query.copy())
    if transformed:
        linear.set_param("W", WEIGHT.copy())
    model = thinc.chain(layer, thinc.reduce_sum()) if pooled else layer
    y, backward = model(rows, is_train=True)
    dy = COTANGENT[: len(LENGTHS)] if pooled else thinc.Ragged(COTANGENT, LENGTHS)
    gradients = {"x": backward(dy).data, "query": layer.get_grad("Q")}
    if transformed:
        gradients["weight"] = linear.get_grad("W")
    return y if pooled else y.data, gradients


def assert_same(y, gradients, wanted):
    assert_close(y, wanted[0], 1e-5)
    assert gradients.keys() == wanted[1].keys()
    for name, right in wanted[1].items():
        assert_close(gradients[name], right, 1e-4, name)


def attend(x, query, weight, *, pooled, **options):
    op = q7x2_jax.parametric_attention_pool if pooled else q7x2_jax.parametric_attention
    keys = None if weight is None else jnp.dot(x, weight.T, precision="highest")
    return op(x, query, LENGTHS, keys=keys, logit_clip=20.0, **options)


@pytest.mark.parametrize(("transformed", "pooled"), [(False, False), (True, False), (True, True)])
def test_the_ops_below_and_beyond_the_clip(implementation, transformed, pooled):
    assert np.abs(X @ QUERY).max() < 20 < np.abs(X @ (10 * QUERY)).max()
    for query in (QUERY, 10 * QUERY):
        arrays = {"x": X, "query": query, "weight": WEIGHT if transformed else None}
        cotangent = COTANGENT[: len(LENGTHS)] if pooled else COTANGENT
        (y,), gradients = with_gradients(
            attend, arrays, [cotangent], pooled=pooled, implementation=implementation
        )
        assert_same(y, gradients, theirs(transformed, query, pooled=pooled))


@either_keys
def test_the_flax_layer(transformed):
    rngs = nnx.Rngs(0)
    linear = nnx.Linear(WIDTH, WIDTH, use_bias=False, precision="highest", rngs=rngs)
    linear.kernel[...] = WEIGHT.T
    layer = q7x2_jax.nn.ParametricAttention(
        WIDTH, key_transform=linear if transformed else None, rngs=rngs
    )
    layer.query[...] = QUERY

    def loss(layer, x):
        y = layer(x, LENGTHS)
        return jnp.sum(y * COTANGENT), y

    (own, dx), y = nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(layer, X)
    gradients = {"x": dx, "query": own["query"][...]}
    if transformed:
        gradients["weight"] = own["key_transform"]["kernel"][...].T
    assert_same(y, gradients, theirs(transformed))


@either_keys
def test_the_torch_layer(transformed, device):
    linear = torch.nn.Linear(WIDTH, WIDTH, bias=False) if transformed else None
    layer = torch_bridge.nn.ParametricAttention(WIDTH, key_transform=linear).to(device)
    state = {"query": QUERY} | ({"key_transform.weight": WEIGHT} if transformed else {})
    layer.load_state_dict({name: torch.tensor(x) for name, x in state.items()})
    x = torch.tensor(X, device=device, requires_grad=True)
    y = layer(x, torch.tensor(LENGTHS, device=device))
    y.backward(torch.tensor(COTANGENT, device=device))
    gradients = {name.split(".")[-1]: p.grad for name, p in layer.named_parameters()}
    assert_same(y, gradients | {"x": x.grad}, theirs(transformed))
