"""The patch beside hub kernels, which transformers sets on loading and on each change of mode."""

import accelerate
import pytest
import torch
from torch import nn

from tests.support import assert_close
from tests.support.models import FAMILIES, OUTPUTS, hidden, linear_layers, ops_called, small_model
from torch_bridge import patch_transformers

kernels = pytest.importorskip("kernels", minversion="0.19.3")


class HubNorm(nn.Module):
    def forward(self, hidden_states, gate):
        return torch.zeros_like(hidden_states)


class HubLayer(nn.Module):
    def forward(self, hidden_states, cache=None, attention_mask=None, **kwargs):
        return torch.zeros_like(hidden_states)


class Repository:
    """Stands in for one on the hub."""

    def __init__(self, layer):
        self.layer = layer

    def load(self):
        return self.layer


@pytest.fixture(autouse=True)
def hub():
    offered = {"RMSNormGated": HubNorm, "Qwen3_5GatedDeltaNet": HubLayer}
    with kernels.use_kernel_mapping({name: {"cpu": Repository(x)} for name, x in offered.items()}):
        yield


@torch.no_grad()
def assert_on_q7x2(layer, wanted):
    with ops_called() as calls:
        assert_close(layer(hidden()), wanted, OUTPUTS)
    assert {"chunk_gated_delta_rule", "gated_rmsnorm"} <= {name for name, *_ in calls}
    assert not kernels.get_kernelized_layers(layer).layers


@pytest.mark.parametrize("hooked", [False, True], ids=["plain", "with accelerate's hooks"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_patch_replaces_hub_kernels_in_both_modes(family, hooked):
    model, untouched = small_model(family), small_model(family)
    layer = linear_layers(model)[0]
    wanted = layer(hidden())
    for module in layer.modules() if hooked else []:
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
    model.set_use_kernels(True)
    assert not layer(hidden()).any()

    patch_transformers(model)
    for training in (False, True, False):
        model.train(training)
        assert_on_q7x2(layer, wanted)

    untouched.set_use_kernels(True)
    assert not linear_layers(untouched)[0](hidden()).any()
