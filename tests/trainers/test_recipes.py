"""The manual's recipes, inside the stacks that they are for. `make trainer-test` installs those."""

import re
import sys
from functools import partial
from importlib import util
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import q7x2_jax
from tests.support import assert_close, normal
from tests.support.rule import SEGMENT_IDS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
MANUAL = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
RECIPES = {"jax": jax, "jnp": jnp, "q7x2_jax": q7x2_jax}
for code in re.findall(r"```python\n(def patch_.*?)```", MANUAL, re.DOTALL):
    exec(code, RECIPES)
IDS = np.abs(SEGMENT_IDS)
X = normal(np.random.default_rng(0), *IDS.shape, 32)


def remembering(model):
    """A fresh layer forgets within a token, and so would hide a lost state."""
    rng = np.random.default_rng(1)

    def draw(path, x):
        offset = -5 * ("dt_bias" in jax.tree_util.keystr(path))
        return x * 0 + normal(rng, *x.shape, scale=0.3) + offset if x.dtype.kind == "f" else x

    nnx.update(model, jax.tree.map_with_path(draw, nnx.state(model, nnx.Param)))
    return model


def assert_recipe_changes_nothing(module, patch, model, run):
    """`run(model)` gives arrays, whose gradients are compared too."""

    def results():
        graph, parameters, others = nnx.split(model, nnx.Param, ...)

        def loss(parameters):
            found = run(nnx.merge(graph, parameters, others, copy=True))
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(found)), found

        traced = jax.jit(jax.grad(loss, has_aux=True)).trace(parameters)
        return "q7x2_chunk_gated" in str(traced.jaxpr), traced.lower().compile()(parameters)

    was_ours, (wanted_gradients, wanted) = results()
    with mock.patch.dict(vars(module)):
        patch(module)
        is_ours, (gradients, found) = results()
    assert is_ours and not was_ours
    jax.tree.map(partial(assert_close, bound=1e-4), found, wanted)
    jax.tree.map(partial(assert_close, bound=1e-3), gradients, wanted_gradients)


@pytest.mark.parametrize("rows", ["plain", "packed", "prefill in pieces"])
def test_tunix(rows):
    module = pytest.importorskip("tunix.models.qwen3p5.model")
    config = module.ModelConfig(
        **{"num_layers": 2, "full_attention_interval": 2, "vocab_size": 40, "embed_dim": 32},
        **{"hidden_dim": 48, "num_heads": 2, "num_kv_heads": 1, "head_dim": 16, "norm_eps": 1e-6},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "rope_theta": 100},
        **{"linear_key_head_dim": 16, "linear_value_head_dim": 8},
        **dict.fromkeys(("dtype", "param_dtype"), jnp.float32),
    )
    tokens = np.random.default_rng(0).integers(0, 40, IDS.shape)
    positions = np.broadcast_to(np.arange(IDS.shape[1]), IDS.shape)
    mask = np.broadcast_to(np.tri(IDS.shape[1], dtype=bool), (*IDS.shape, IDS.shape[1]))

    def run(model):
        if rows != "prefill in pieces":
            ids = jnp.asarray(IDS) if rows == "packed" else None
            return model(tokens, positions, None, mask, segment_ids=ids)[0]
        cache = model.init_cache(*IDS.shape, jnp.float32)
        for part in (slice(70), slice(70, None)):
            logits, cache = model(tokens[:, part], positions[:, part], cache, mask[:, part])
        return logits, cache["layer_0"]["recurrent_state"]

    model = remembering(module.Qwen3p5(config, rngs=nnx.Rngs(0)))
    patch = partial(RECIPES["patch_tunix"], dtype=jnp.float32)
    assert_recipe_changes_nothing(module, patch, model, run)


@pytest.mark.parametrize("mode", ["train", "prefill"])
@pytest.mark.parametrize("has_mesh", [False, True])
def test_maxtext(mode, has_mesh):
    module = pytest.importorskip("maxtext.models.qwen3")
    from maxtext.configs import pyconfig

    settings = {"base_emb_dim": 32, "gdn_num_key_heads": 2, "gdn_num_value_heads": 4}
    settings |= {"gdn_key_head_dim": 16, "gdn_value_head_dim": 8, "dtype": "float32"}
    settings |= {"skip_jax_distributed_system": True, "enable_checkpointing": False}
    base = str(Path(pyconfig.__file__).with_name("base.yml"))
    config = pyconfig.initialize(["", base], run_name="test", log_config=False, **settings)
    devices = np.reshape(jax.devices()[:1], [1] * len(config.mesh_axes))
    mesh = jax.sharding.Mesh(devices, config.mesh_axes) if has_mesh else None
    layer = module.Qwen3NextGatedDeltaNet(config, X.shape, mesh, model_mode=mode, rngs=nnx.Rngs(0))

    def run(layer):
        """In prefill, the second call goes on from the first one's state."""
        call = partial(layer, X, mode, decoder_segment_ids=jnp.asarray(IDS))
        return [call()[0] for _ in range(1 if mode == "train" else 2)]

    assert_recipe_changes_nothing(module, RECIPES["patch_maxtext"], remembering(layer), run)


def test_skyrl(monkeypatch):
    if util.find_spec("peft") is None:  # SkyRL saves adapters with it, and it would bring in torch.
        monkeypatch.setitem(sys.modules, "peft", mock.Mock())
    module = pytest.importorskip("skyrl.tx.models.qwen3_5")
    from transformers import Qwen3_5TextConfig

    sizes = {"hidden_size": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
    options = {"max_lora_adapters": 0, "max_lora_rank": 0, "shard_attention_heads": False}
    config = module.Qwen3_5Config(Qwen3_5TextConfig(**sizes), **options)
    mesh = jax.make_mesh((1, 1), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)
    with jax.set_mesh(mesh):
        layer = module.Qwen3_5GatedDeltaNet(config, 0, dtype=jnp.float32, rngs=nnx.Rngs(0))
        assert_recipe_changes_nothing(
            *(module, RECIPES["patch_skyrl"], remembering(layer)),
            lambda layer: layer(jnp.asarray(X), attention_mask=jnp.asarray(IDS != 0)),
        )
