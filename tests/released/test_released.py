"""What release 0.1.0 stored still opens, and the programs in its manual still run.

That release wrote the files in `stored/`, so never write them again. Its grid is tested with the
other grids.
"""

import json
import re
from pathlib import Path

import jax
import pytest
import torch
from flax import nnx, serialization

import q7x2_jax
import torch_bridge
from q7x2_jax._core.cost import profile_file
from tests.support import assert_close
from tests.support.models import small_model

ROOT, STORED = Path(__file__).parents[2], Path(__file__).with_name("stored")
PROGRAMS = json.loads((STORED / "programs.json").read_bytes())
SIZES = {"num_k_heads": 2, "num_v_heads": 4, "head_k_dim": 4, "head_v_dim": 2}


def test_the_flax_layers_parameters():
    stored = serialization.msgpack_restore((STORED / "flax_layer.msgpack").read_bytes())
    layer = nnx.eval_shape(lambda: q7x2_jax.nn.GatedDeltaNet(8, **SIZES, rngs=nnx.Rngs(0)))
    shapes = nnx.to_pure_dict(nnx.state(layer)), stored["weights"]
    assert all(jax.tree.leaves(jax.tree.map(lambda x, y: x.shape == y.shape, *shapes)))
    nnx.update(layer, stored["weights"])
    with jax.default_matmul_precision("float32"):
        assert_close(layer(stored["x"])[0], stored["y"], 1e-5)


def test_the_torch_layers_state_dict():
    stored, layer = torch.load(STORED / "torch_layer.pt"), torch_bridge.nn.GatedDeltaNet(8, **SIZES)
    layer.load_state_dict(stored["weights"])
    assert_close(layer(stored["x"])[0], stored["y"], 1e-5)


def test_a_device_profile():
    stored = json.loads((STORED / "profile.json").read_bytes())
    profile = profile_file.load(STORED / "profile.json")
    assert {kind: x._asdict() for kind, x in profile.kinds.items()} == stored["kinds"]
    assert (profile.tflops, profile.memory_gb_per_s) == (stored["tflops"], 3350)


@pytest.mark.parametrize("page", PROGRAMS)
def test_the_manuals_programs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for checkpoint in re.findall(r'from_pretrained\("(.*?)"', "".join(PROGRAMS[page])):
        small_model("qwen3_5").save_pretrained(checkpoint)  # A folder comes before the hub.
    names = {"__name__": "__main__"}
    with torch.compiler.set_stance(force_backend="eager"):
        for code in PROGRAMS[page]:
            exec(compile(code, page, "exec"), names)
    arrays = [x for x in names.values() if isinstance(x, jax.Array | torch.Tensor)]
    assert not [x for x in arrays if not getattr(x, "is_meta", False) and (x != x).any()]
