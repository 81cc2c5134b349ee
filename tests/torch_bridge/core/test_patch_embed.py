import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_bridge
from tests.support import assert_close
from tests.support.patches import exact_embedding, nearest_tf32
from torch_bridge._general import run as _general
from torch_bridge.nn import OasisPatchEmbed
from torch_bridge.nn._patch_embed import _convolution_precision


def layer_and_images(device, **options):
    torch.manual_seed(0)
    layer = OasisPatchEmbed(6, 9, 2, in_chans=5, embed_dim=24, **options).to(device)
    return layer, torch.randn(3, 5, 6, 9, device=device)


def convolved(layer, x):
    weight, bias = layer.proj.weight.double(), layer.proj.bias.double()
    return functional.conv2d(x.double(), weight, bias, stride=2).movedim(1, -1)


def test_the_layer_has_the_keys_and_attributes_of_the_original():
    layer = OasisPatchEmbed(360, 650, 20, embed_dim=8, norm_layer=nn.LayerNorm)
    assert {name: tuple(x.shape) for name, x in layer.state_dict().items()} == {
        "proj.weight": (8, 3, 20, 20),
        "proj.bias": (8,),
        "norm.weight": (8,),
        "norm.bias": (8,),
    }
    assert (layer.img_size, layer.patch_size) == ((360, 650), (20, 20))
    assert (layer.grid_size, layer.num_patches) == ((18, 32), 576)


def test_the_layer_is_its_convolution_on_channels_last_input(device):
    layer, x = layer_and_images(device, norm_layer=nn.LayerNorm, flatten=False, precision="float32")
    layer.to(memory_format=torch.channels_last)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    got, wanted = layer(x), layer.norm(convolved(layer, x).float())
    assert_close(got, wanted, 1e-5)
    leaves, cotangent = (x, *layer.parameters()), torch.randn_like(got)
    for pair in zip(
        *(torch.autograd.grad(y, leaves, cotangent) for y in (got, wanted)), strict=True
    ):
        assert_close(*pair, 1e-4)


def test_float16_autocast(device):
    layer, x = layer_and_images(device)
    with torch.autocast(device, torch.float16):
        got = layer(x)
    wanted = convolved(layer, x).flatten(1, 2)
    assert got.dtype == torch.float16
    assert_close(got, wanted, 5e-3)
    gradients = [torch.autograd.grad(y.square().sum(), layer.proj.weight)[0] for y in (got, wanted)]
    assert_close(*gradients, 1e-2)


def test_the_default_precision_is_that_of_a_convolution(device):
    layer, x = layer_and_images(device)
    arrays = [a.detach().cpu().numpy() for a in (x, layer.proj.weight, layer.proj.bias)]
    wanted = exact_embedding(*arrays, precision="tf32" if device == "cuda" else "float32")
    torch.compiler.reset()
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        assert_close(function(x), wanted, 1e-6)


def test_the_default_precision_follows_cudnn():
    def on_cuda(x):
        return x + 1, _convolution_precision("cuda")

    compiled = torch.compile(on_cuda, fullgraph=True, backend="eager")
    assert compiled(torch.ones(1))[1] == "tf32"
    for flags in ({"enabled": True, "allow_tf32": False}, {"enabled": False, "allow_tf32": True}):
        with torch.backends.cudnn.flags(**flags):
            assert _convolution_precision("cuda") == compiled(torch.ones(1))[1] == "float32"
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert _convolution_precision("cuda") == "tf32"
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        found = _convolution_precision("cuda")
        torch.backends.cudnn.allow_tf32 = True
    assert found == "float32"


def test_another_image_size_needs_random_sample():
    layer, x = layer_and_images("meta")
    with pytest.raises(AssertionError, match=r"image size \(6, 9\) unless .*got \(4, 9\)"):
        layer(x[:, :, :4])
    assert layer(x[:, :, :4], random_sample=True).shape == (3, 8, 24)
    with pytest.raises(ValueError, match=r"x must have shape \[B, C, H, W\]"):
        layer(x[0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"patch_size": (2, 2, 2)}, ValueError, "patch_size must be one int or 2 of them"),
        ({"img_width": 0}, ValueError, "img_width must be at least 1"),
        ({"norm_layer": nn.LayerNorm(4)}, TypeError, "norm_layer must make a module"),
        ({"precision": "ieee"}, ValueError, "precision must be one of"),
    ],
)
def test_a_bad_layer_is_named(options, error, message):
    with pytest.raises(error, match=message):
        OasisPatchEmbed(**options)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("shape", [(), (3, 7)])
def test_round_tf32(monkeypatch, device, exact, shape):
    monkeypatch.setattr(_general, "_runs_exact", lambda *_: exact)
    x = torch.randn(shape, device=device).t().requires_grad_()
    y = torch_bridge.round_tf32(x)
    assert_close(y, nearest_tf32(x.detach().cpu().numpy()), 0)
    assert torch.equal(torch.autograd.grad(y, x, x.detach())[0], x)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [3, 6, 32])
def test_tf32_is_what_cudnn_gives_for_2x2_patches(batch):
    torch.manual_seed(0)
    layer = OasisPatchEmbed(18, 32, 2, 16, 1024, flatten=False).cuda()
    x = torch.randn(batch, 16, 18, 32, device="cuda")
    assert_close(layer(x), layer.proj(x).movedim(1, -1), 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "tf32x3"])
@pytest.mark.parametrize("batch", [1, 5])
def test_20x20_patches_through_the_triton_package(precision, batch):
    torch.manual_seed(0)
    layer = OasisPatchEmbed(360, 640, 20, 3, 1024, precision=precision).cuda()
    x = torch.randn(batch, 3, 360, 640)
    x[0, 0, 0, 0] = 1e-12
    arrays = [a.detach().cpu().numpy() for a in (x, layer.proj.weight, layer.proj.bias)]
    assert_close(
        layer(x.cuda())[:1], exact_embedding(arrays[0][:1], *arrays[1:], precision=precision), 1e-5
    )
