"""What is attached to a submodule takes effect, even where a kernel would read its weights."""

import copy

import pytest
import torch
from torch.nn.utils import parametrize, prune

from tests.support import assert_close
from tests.support.models import HIDDEN, OUTPUTS, gradients, hidden, without_tf32
from torch_bridge.nn import KimiDeltaAttention, OasisPatchEmbed


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


def by_a_subclass(module, name):
    class Adapted(type(module)):
        def forward(self, *args, **kwargs):
            own = self._parameters[name]
            self._parameters[name] = 2 * own
            try:
                return super().forward(*args, **kwargs)
            finally:
                self._parameters[name] = own

    module.__class__ = Adapted


def by_a_hook(module, name):
    """Pruning makes the weight anew before each call."""
    prune.identity(module, name)
    getattr(module, f"{name}_orig").data *= 2


def by_a_parametrization(module, name):
    parametrize.register_parametrization(module, name, Doubled())


every_way_to_double = pytest.mark.parametrize(
    "attach", [by_a_subclass, by_a_hook, by_a_parametrization]
)


def attached_and_merged(layer, attach, path):
    merged, (owner, name) = copy.deepcopy(layer), path.split(".")
    merged.get_parameter(path).data *= 2
    attach(getattr(layer, owner), name)
    return layer, merged


def kimi(device, **options):
    torch.manual_seed(0)
    return KimiDeltaAttention(HIDDEN, num_heads=4, head_dim=16, device=device, **options)


@every_way_to_double
@pytest.mark.parametrize("path", ["conv1d.weight", "o_norm.weight", "forget_gate.dt_bias"])
@without_tf32()
@torch.no_grad()
def test_a_decode_step(attach, path, device):
    layer, merged = attached_and_merged(kimi(device, implementation="triton"), attach, path)
    token, cache = hidden(device, 1, 1), merged.init_cache(1)
    cache.recurrent.normal_(std=0.1)
    assert_close(layer(token, cache=cache)[0], merged(token, cache=cache)[0], OUTPUTS)


@without_tf32()
def test_the_forget_gate_in_training(device):
    layer, x, seen = kimi(device, lower_bound=-5.0), hidden(device), []
    wanted = gradients(layer, layer(x)[0].square().sum())
    layer.forget_gate.register_full_backward_hook(lambda _, __, dy: seen.append(dy[0].shape))
    got = gradients(layer, layer(x.requires_grad_())[0].square().sum(), x=x)
    assert seen == [(*x.shape[:2], 4, 16)]
    for name, gradient in wanted.items():
        assert_close(got[name], gradient, 1e-3, name)


@every_way_to_double
@pytest.mark.parametrize("flatten", [True, False])
@torch.no_grad()
def test_the_patch_embedding(attach, flatten):
    plain = OasisPatchEmbed(5, 6, 2, embed_dim=8, flatten=flatten)
    layer, merged = attached_and_merged(plain, attach, "proj.weight")
    x = torch.randn(2, 3, 5, 6)
    assert_close(layer(x), merged(x), 1e-5)


def test_peft():
    peft = pytest.importorskip("peft")
    layer, x = OasisPatchEmbed(5, 6, 2, embed_dim=8), torch.randn(2, 3, 5, 6)
    config = peft.LoraConfig(target_modules=["proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(layer, config)
    assert_close(adapted(x), adapted.merge_and_unload()(x), 1e-5)
    with pytest.raises(ValueError, match="not supported"):
        peft.get_peft_model(kimi("cpu"), peft.LoraConfig(target_modules=["conv1d"]))
