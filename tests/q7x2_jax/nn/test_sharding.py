"""The Flax layer on a mesh gives what it gives on one device."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P

from q7x2_jax._blocks.linear_attention import AXES
from q7x2_jax.nn import GatedDeltaNet
from tests.support import assert_close, normal
from tests.support.meshes import compile_quickly, make_mesh, traffic

X = normal(np.random.default_rng(0), 2, 16, 8)
MASK = np.array([[0] * 9 + [1] * 5 + [0] * 2, [1] * 3 + [0] * 4 + [1, 0, 1] + [0] * 5 + [1]], bool)
CUT = P(None, "time")


@pytest.fixture(autouse=True)
def float32_matmuls():
    with jax.default_matmul_precision("float32"):
        yield


@cache
def layer_and_cache():
    """A layer that remembers for many tokens, and a cache that is not empty."""
    sizes = {"num_k_heads": 2, "num_v_heads": 4, "head_k_dim": 4, "head_v_dim": 4}
    layer = nnx.eval_shape(lambda: GatedDeltaNet(8, **sizes, rngs=nnx.Rngs(0)))
    rng, shapes = np.random.default_rng(1), (layer, jax.eval_shape(partial(layer.init_cache, 2)))
    layer, state = jax.tree.map(lambda x: normal(rng, *x.shape, scale=0.5), shapes)
    layer.dt_bias[...] -= 4
    return layer, state


def on_mesh(length=16, time=None):
    """The layer, the tokens and the cache, with their rows over "data" and heads over "model"."""
    layer, state = layer_and_cache()

    def put(path, x):
        axes = AXES[jax.tree_util.keystr(path[:1], simple=True)].split()
        return jax.device_put(x, P(*("model" if axis == "Hk" else None for axis in axes)))

    specs = type(state)(P("data", None, "model"), P("data", "model"))
    x = jax.device_put(X[:, :length], P("data", time))
    return jax.tree.map_with_path(put, layer), x, jax.device_put(state, specs)


def call(layer, x, state, mask=None, **options):
    return layer(x, cache=state, attention_mask=mask, **options)


def cut_call(layer, x, state, mask, mask_spec=CUT):
    return jax.shard_map(
        partial(call, axis_name="time"),
        in_specs=(P(), CUT, P(), mask_spec),
        out_specs=(CUT, P()),
        axis_names={"time"},
    )(layer, x, state, mask)


def with_gradients(function, *arguments):
    results, pull_back = jax.vjp(function, *arguments)
    return results, pull_back(jax.tree.map(jnp.cos, results))


def assert_all_close(got, wanted):
    jax.tree.map(partial(assert_close, bound=1e-4), got, wanted)


@cache
def on_one_device():
    arguments = layer_and_cache()[0], X, layer_and_cache()[1]
    run = partial(with_gradients, partial(call, mask=MASK))
    return compile_quickly(run, *arguments)(*arguments)


@pytest.mark.parametrize(("kind", "length"), [("Auto", 16), ("Explicit", 1)])
def test_with_sharded_heads_only_the_output_is_summed(kind, length):
    with jax.set_mesh(make_mesh(kind, data=2, model=2)):
        arguments = on_mesh(length)
        compiled = compile_quickly(call, *arguments)
        got = compiled(*arguments)
    assert traffic(compiled) == {"all-reduce": got[0].size // 2}
    arguments = jax.tree.map(np.asarray, arguments)
    assert_all_close(got, compile_quickly(call, *arguments)(*arguments))


def test_gradients_on_explicit_axes():
    with jax.set_mesh(make_mesh("Explicit", data=2, model=2)):
        arguments = on_mesh()
        compiled = compile_quickly(partial(with_gradients, partial(call, mask=MASK)), *arguments)
        assert_all_close(compiled(*arguments), on_one_device())
    assert set(traffic(compiled)) == {"all-reduce"}


def test_rows_time_and_heads_all_cut_with_padding_across_the_cut():
    with jax.set_mesh(make_mesh(data=2, time=2, model=2)):
        arguments = on_mesh(time="time")
        run = partial(with_gradients, partial(cut_call, mask=MASK))
        compiled = compile_quickly(run, *arguments)
        assert_all_close(compiled(*arguments), on_one_device())
    assert set(traffic(compiled)) == {"all-reduce", "collective-permute"}


def test_a_whole_mask_serves_as_a_cut_one():
    arguments = layer_and_cache()[0], np.where(MASK[..., None], X, np.nan), layer_and_cache()[1]
    with jax.set_mesh(make_mesh(time=4)):
        compiled = compile_quickly(partial(cut_call, mask=MASK, mask_spec=P()), *arguments)
        assert_all_close(compiled(*arguments), on_one_device()[0])


def test_what_shard_map_must_not_cut():
    layer, state = layer_and_cache()
    with jax.set_mesh(make_mesh(time=2)):
        with pytest.raises(ValueError, match="this device's 8 columns, or at least the whole"):
            jax.eval_shape(partial(cut_call, mask_spec=P()), layer, X, state, MASK[:, :9])
        cut_parameters = jax.shard_map(lambda layer: layer(X)[0], in_specs=P("time"), out_specs=P())
        with pytest.raises(ValueError, match="leave the parameters' mesh axes out"):
            jax.eval_shape(cut_parameters, layer)


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_decode_scan_from_a_new_cache_and_an_export_on_explicit_axes(is_traced):
    def decode(layer, x, state):
        step = lambda state, token: layer(token, cache=state)[::-1]  # noqa: E731
        return jax.lax.scan(step, state, x.swapaxes(0, 1)[:, :, None])[1][:, :, 0].swapaxes(0, 1)

    def begin(layer):
        return layer.init_cache(2, batch_axis="data"), layer.to_transformers()

    with jax.set_mesh(make_mesh("Explicit", data=2, model=2)):
        layer, x, _ = on_mesh()
        state, weights = (jax.jit(begin) if is_traced else begin)(layer)
        got = jax.jit(decode)(layer, x, state)
    layer = layer_and_cache()[0]
    assert_close(got, jax.jit(lambda layer: layer(X)[0])(layer), 1e-4)
    jax.tree.map(np.testing.assert_array_equal, weights, layer.to_transformers())
