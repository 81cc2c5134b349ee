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

    def rule(implementation):
        q, k, v = (normal(1, 3300, heads, 128, dtype=torch.bfloat16) for heads in (1, 1, 3))
        g, beta = (torch.full((1, 3300, 3), x, device=device).requires_grad_() for x in (-0.1, 0.5))
        options = {
            "g": g,
            "beta": beta,
            "initial_state": normal(3, 3, 128, 128),
            "cu_seqlens": torch.tensor([1, 3, 3, 3290], device=device),
            "output_final_state": True,
            "normalize_qk": True,
            "implementation": implementation,
        }
        return "chunk_gated_delta_rule", (q, k, v), 3300, options

    lengths = torch.arange(5000, device=device) % 3
    pixels, weight = normal(32, 3, 226, 228), normal(768, 3, 16, 16)
    return {
        f"{name}-{index}": (name, args, 21, kwargs)
        for name, own in samples(device).items()
        for index, (args, kwargs) in enumerate(own)
    } | {
        "triton, in pieces": rule("triton"),
        "mosaic, in pieces": rule("mosaic"),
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
