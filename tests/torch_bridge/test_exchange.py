import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import torch_bridge
from torch_bridge import to_jax, to_torch
from torch_bridge._core import execution, register


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.bool]
)
def test_a_round_trip_shares_memory(device, dtype):
    tensor = torch.arange(96, device=device).remainder(3).to(dtype).view(4, 1, 24).transpose(0, 1)
    array = to_jax(tensor)
    back = to_torch(array)
    assert tensor.data_ptr() == array.unsafe_buffer_pointer() == back.data_ptr()
    assert back.dtype == dtype
    assert torch.equal(back, tensor)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x[:, ::2],
        lambda x: x.flatten()[1:],
        lambda x: x[:1].expand(3, -1),
        lambda x: x[:0],
        lambda x: x[1, 1],
        lambda x: x.requires_grad_(),
        lambda x: torch.complex(x, x).conj().imag,
    ],
)
def test_any_view(device, view):
    tensor = view(torch.arange(24.0, device=device).view(4, 6))
    np.testing.assert_array_equal(to_jax(tensor) + 1, (tensor + 1).detach().cpu().numpy())


def test_nothing_is_narrowed_in_silence(device):
    assert to_jax(torch.tensor([-(2**31), 7], device=device)).tolist() == [-(2**31), 7]
    with pytest.raises(ValueError, match="holds 2147483648"):
        to_jax(torch.tensor([7, 2**31], device=device))
    wide = torch.tensor([0.1], dtype=torch.float64, device=device)
    with pytest.raises(TypeError, match="float64, which JAX's 32-bit mode cannot hold"):
        to_jax(wide)
    with jax.enable_x64(True):
        assert to_jax(wide).tolist() == [0.1]


def test_a_tensor_outlives_its_array():
    array = jnp.arange(1000.0) * 2
    tensor = to_torch(array)
    array.delete()
    (jnp.arange(1000.0) * 3).block_until_ready()
    assert tensor[-1] == 1998


def test_what_cannot_cross():
    with pytest.raises(TypeError, match="takes a torch tensor, got ndarray"):
        to_jax(np.zeros(2))
    with pytest.raises(TypeError, match="on meta"):
        to_jax(torch.zeros(2, device="meta"))
    with pytest.raises(TypeError, match="takes a concrete JAX array"):
        jax.jit(to_torch)(jnp.zeros(2))


def test_a_tensor_on_an_amd_gpu_is_refused_as_such(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(execution, "make_plan", None)  # It would take the card for NVIDIA's.
    op = torch_bridge.gated_rmsnorm
    with FakeTensorMode():
        x = torch.ones(3, 5, device="cuda")
    monkeypatch.setattr(register, "is_real", lambda _: True)
    for call in (lambda: op(x, x), lambda: torch_bridge.to_jax(x)):
        with pytest.raises(TypeError, match="or an NVIDIA GPU, got a tensor on an AMD GPU"):
            call()
