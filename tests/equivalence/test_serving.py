"""Both layers of both frameworks on a server's pool."""

import random
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import given

import q7x2_jax
import torch_bridge
from tests.support import HAS_GPU, assert_close
from tests.support.meshes import make_mesh
from tests.support.server import SLOTS, WIDTH, Server
from tests.support.strategies import examples, seeds

LAYERS = {
    "GatedDeltaNet": {"num_k_heads": 2, "num_v_heads": 4, "head_k_dim": 16, "head_v_dim": 8},
    "KimiDeltaAttention": {"num_heads": 2, "head_dim": 16},
}
both_layers = pytest.mark.parametrize("kind", LAYERS)


def flax_layer(kind, **options):
    layer = getattr(q7x2_jax.nn, kind)(WIDTH, **LAYERS[kind], **options, rngs=nnx.Rngs(0))
    layer.dt_bias[...] -= 3  # So that it remembers.
    return layer


def torch_layer(kind, device="cpu", **options):
    torch.manual_seed(0)
    layer = getattr(torch_bridge.nn, kind)(WIDTH, **LAYERS[kind], **options)
    getattr(layer, "forget_gate", layer).dt_bias.data -= 3
    return layer.to(device)  # A GPU would draw other weights.


class InFlax:
    def __init__(self, kind, implementation):
        self.layer, self.programs = flax_layer(kind, implementation=implementation), {}
        plain = flax_layer(kind, implementation="xla")

        def step(pool, x, indices):
            with jax.default_matmul_precision("highest"):
                return self.layer(x, cache=pool, **indices)

        self.step = jax.jit(step, donate_argnums=0)
        self.alone = jax.jit(jax.default_matmul_precision("highest")(lambda x: plain(x)[0]))

    def reset(self):
        self.cache = jax.tree.map(lambda x: jnp.full_like(x, np.nan), self.layer.init_cache(SLOTS))

    def call(self, x, **indices):
        if x.shape not in self.programs:
            self.programs[x.shape] = self.step.lower(self.cache, x, indices).compile()
        y, self.cache = self.programs[x.shape](self.cache, x, indices)
        return np.asarray(y)

    def pool(self):
        return [np.array(x) for x in self.cache]


class InTorch:
    """Both states of a slot lie in one page of memory, as in vLLM. A GPU replays CUDA graphs."""

    def __init__(self, kind, implementation):
        self.device, self.graphs = "cuda" if HAS_GPU else "cpu", {}
        self.layer = torch_layer(kind, self.device, implementation=implementation)
        self.plain = torch_layer(kind, implementation="xla")
        like = self.layer.init_cache(SLOTS)
        sizes = [x[0].numel() for x in like]
        self.pages = torch.empty(SLOTS, sum(sizes) + 12, device=self.device)
        parts = self.pages.split([*sizes, 12], dim=1)
        self.cache = type(like)(*(x.view(y.shape) for x, y in zip(parts, like, strict=False)))
        self.is_captured = HAS_GPU and implementation != "xla"

    def reset(self):
        self.pages.fill_(np.nan)

    @torch.no_grad()
    def alone(self, x):
        return self.plain(torch.tensor(x))[0].numpy()

    @torch.no_grad()
    def call(self, x, **indices):
        given = {
            key: torch.tensor(x, device=self.device) for key, x in ({"x": x} | indices).items()
        }
        if x.shape in self.graphs:
            graph, inputs, y = self.graphs[x.shape]
            for key, tensor in given.items():
                inputs[key].copy_(tensor)
            graph.replay()
            return y.cpu().numpy()
        y, pool = self.layer(**given, cache=self.cache)
        assert pool.conv is self.cache.conv and pool.recurrent is self.cache.recurrent
        if self.is_captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.graphs[x.shape] = graph, given, self.layer(**given, cache=self.cache)[0]
        return y.cpu().numpy()

    def pool(self):
        assert self.pages[:, -12:].isnan().all()
        return [x.cpu().numpy().copy() for x in self.cache]


served = cache(lambda framework, kind, implementation: framework(kind, implementation))


@both_layers
@pytest.mark.parametrize("implementation", ["xla", "triton"])
@pytest.mark.parametrize("framework", [InFlax, InTorch])
@examples(5, shrink=False)
@given(seed=seeds)
def test_any_history_gives_each_request_its_own_results(framework, kind, implementation, seed):
    layer = served(framework, kind, implementation)
    layer.reset()
    Server(layer, random.Random(seed)).play(7)


@both_layers
@pytest.mark.parametrize("length", [1, 3])
@torch.no_grad()
def test_the_fused_step_of_one_sequence_is_the_ops_one_by_one(kind, length, device):
    layer, x = torch_layer(kind, device, implementation="triton"), torch.randn(1, length, WIDTH)
    cache = type(like := layer.init_cache(1))(*map(torch.randn_like, like))
    got = layer(x.to(device), cache=cache)
    layer.implementation = "xla"
    for one, other in zip(
        *map(jax.tree.leaves, (got, layer(x.to(device), cache=cache))), strict=True
    ):
        assert_close(one, other, 1e-5)


@pytest.mark.parametrize(("batch", "is_fused"), [("512", True), ("513", False), ("any", False)])
def test_only_a_step_that_is_known_to_be_small_is_fused(batch, is_fused):
    layer, (rows,) = flax_layer("GatedDeltaNet"), jax.export.symbolic_shape(batch)
    x, cache = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype),
        (jnp.ones((1, 1, WIDTH)), layer.init_cache(1)),
    )
    program = str(jax.make_jaxpr(lambda x, cache: layer(x, cache=cache))(x, cache))
    assert ("mixer_step" in program) == is_fused


@both_layers
@pytest.mark.parametrize("mesh_kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("length", [2, 70])
def test_a_pool_that_is_sharded_over_heads_stays_so(kind, mesh_kind, length):
    x = np.random.default_rng(0).standard_normal((2, length, WIDTH), np.float32)
    indices = {"state_indices": np.int32([3, 0]), "start_indices": np.int32([-1, 0])}
    step = jax.jit(lambda layer, pool: layer(x, cache=pool, **indices))
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = step(plain := flax_layer(kind), plain.init_cache(4))
        with jax.set_mesh(make_mesh(mesh_kind, model=2)):
            layer = flax_layer(kind, sharding={"heads": "model"})
            pool = layer.init_cache(4)
            compiled = step.lower(layer, pool).compile()
            got = compiled(layer, pool)
    assert "all-gather" not in compiled.as_text()
    for before, after in zip(pool, got[1], strict=True):
        assert after.sharding.is_equivalent_to(before.sharding, after.ndim)
        assert not after.sharding.is_fully_replicated
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), got, wanted)


def half_frozen(layer, call):
    layer.requires_grad_(False).A_log.requires_grad_()


REFUSED = {
    "a gradient": (half_frozen, NotImplementedError, "no gradient with state_indices"),
    "no kernel": (
        lambda layer, _: setattr(layer, "implementation", "mosaic"),
        ValueError,
        "Hopper",
    ),
    "float64": (
        lambda _, call: call.update(cache=(call["cache"][0], call["cache"][1].double())),
        TypeError,
        "cache.recurrent must be float32",
    ),
    "fewer slots": (
        lambda _, call: call.update(cache=(call["cache"][0], call["cache"][1][:2])),
        ValueError,
        "a row for each slot",
    ),
    "twice": (lambda _, call: call["state_indices"].zero_(), ValueError, "each slot once"),
    "too few": (
        lambda _, call: call.update(state_indices=torch.tensor([0])),
        ValueError,
        "each of the 2 sequences",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refused_call_leaves_the_pool_as_it_was(case):
    (change, error, message), layer = REFUSED[case], torch_layer("GatedDeltaNet")
    pool = layer.requires_grad_(False).init_cache(3)
    call = {"cache": pool, "state_indices": torch.tensor([1, 0])}
    change(layer, call)
    with pytest.raises(error, match=message):
        layer(torch.ones(2, 20, WIDTH), **call)
    assert not any(x.any() for x in pool)


def test_slots_need_a_pool():
    x, slots = np.ones((1, 2, WIDTH), np.float32), np.int32([0])
    with pytest.raises(ValueError, match="needs a pool from init_cache"):
        flax_layer("GatedDeltaNet")(x, state_indices=slots)
    with pytest.raises(ValueError, match="start_indices is for a pool"):
        torch_layer("GatedDeltaNet")(torch.tensor(x), start_indices=torch.tensor(slots))
