"""Indices on a GPU are not checked, and bad ones must do no harm.

These calls launch every kernel, so they are also the ones to run under NVIDIA's memcheck.
"""

import numpy as np
import pytest
import torch

import torch_bridge  # noqa: F401
from tests.support.bounds import variants
from tests.support.samples import map_tensors, results_and_gradients, samples, tensors_of


def calls(device):
    """By a name of its own, each call's op, arguments and number of tokens."""
    torch.manual_seed(0)

    def normal(*shape, dtype=torch.float32):
        return torch.randn(shape).to(device, dtype).requires_grad_()

    def rule(implementation, keys=128, values=128, channels=(), **more):
        q, k = (normal(1, 3300, 1, keys, dtype=torch.bfloat16) for _ in "qk")
        v = normal(1, 3300, 3, values, dtype=torch.bfloat16)
        g, beta = (
            torch.full((1, 3300, 3, *last), x, device=device).requires_grad_()
            for x, last in ((-0.1, channels), (0.5, ()))
        )
        options = {
            "g": g,
            "beta": beta,
            "initial_state": normal(3, 3, keys, values),
            "cu_seqlens": torch.tensor([1, 3, 3, 3290], device=device),
            "output_final_state": True,
            "normalize_qk": True,
            "implementation": implementation,
        }
        arrays = (q, k, v), options | more
        args, kwargs = map_tensors(torch.Tensor.detach, arrays) if more else arrays
        return "chunk_gated_delta_rule", args, 3300, kwargs

    def indices(*values):
        return torch.tensor(values, device=device)

    in_pool = {
        "initial_state": normal(5, 3, 128, 128),
        "state_indices": indices(0, 1, 2),
        "start_indices": indices(3, -1, 3),
        "snapshot_at": indices(0, 0, 2048),
        "snapshot_indices": indices(-1, -1, 4),
    }
    in_drafts = {
        "initial_state": normal(5, 3, 128, 128),
        "cu_seqlens": indices(1, 3, 3, 12),
        "state_indices": indices([0, 1] + [-1] * 7, [-1] * 9, [-1] * 8 + [2]),
        "start_indices": indices(3, -1, 3),
    }

    lengths = torch.arange(5000, device=device) % 3
    pixels, weight = normal(32, 3, 226, 228), normal(768, 3, 16, 16)
    return {
        f"{name}-{index}": (name, args, 21, kwargs)
        for name, own in samples(device).items()
        for index, (args, kwargs) in enumerate(own)
    } | {
        "triton, in pieces": rule("triton"),
        "mosaic, in pieces": rule("mosaic"),
        "mosaic, other heads": rule("mosaic", 96, 192),
        "mosaic, channel gates": rule("mosaic", channels=[128]),
        "triton, channel gates": rule("triton", channels=[128]),
        "mosaic, in a pool": rule("mosaic", **in_pool),
        "drafts": ("recurrent_gated_delta_rule", *rule("triton", **in_drafts)[1:]),
        "many lengths": ("parametric_attention", (normal(6000, 8), normal(8), lengths), 6000, {}),
        "many patches": ("patch_embed", (pixels, weight), 0, {}),
    }


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.hopper] * ("mosaic" in x)) for x in calls("meta")]
)
def test_bad_indices_change_no_input_and_no_later_call(case):
    name, args, length, kwargs = calls("cuda")[case]
    inputs = tensors_of((args, kwargs))
    saved = [x.detach().clone() for x in inputs]

    def run(change=lambda x: x):
        def own(x):  # An op writes its pool.
            return change(x).clone() if "state_indices" in kwargs else change(x)

        return results_and_gradients(
            getattr(torch.ops.q7x2, name), *map_tensors(own, (args, kwargs))
        )

    wanted = run()
    for indices in (x for x in inputs if not x.is_floating_point()):
        for bad in variants(np.int32(indices.cpu().numpy()), length):
            run(lambda x, old=indices, new=bad: torch.tensor(new).to(x) if x is old else x)
    assert all(map(torch.equal, inputs, saved))
    assert all(map(torch.equal, run(), wanted))
