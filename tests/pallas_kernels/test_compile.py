"""The kernels go all the way to machine code, and fit the cards, with no GPU at hand."""

import pytest
import torch

import q7x2_jax
from pallas_kernels.card import H100, Card
from pallas_kernels.launch import launch_p
from pallas_kernels.standalone import Operand, triton_ir
from q7x2_jax._ops.conv import causal_conv1d_split
from q7x2_jax._ops.gating import gdn_gates
from tests.support.jobs import program_for
from tests.support.samples import sample_ids, samples
from torch_bridge._direct.plan import _SMALL_OPS
from torch_bridge._direct.triton_compiler import compile_ir

pytest.importorskip("triton")

A100, A10, L4 = Card(80, 108), Card(86, 72), Card(89, 58)
FUNCTIONS = vars(q7x2_jax) | {"_causal_conv1d_split": causal_conv1d_split, "_gdn_gates": gdn_gates}


def assert_compiles(function, args, kwargs, card):
    """Forward and backward consist of launches and the small ops that the bridge can replay."""
    passes = [False] if "state_indices" in kwargs else [False, True]
    steps = [
        s
        for b in passes
        for s in program_for(
            function, args, kwargs | {"implementation": "triton"}, card, backward=b
        ).steps
    ]
    assert {step.primitive.name for step in steps} - set(_SMALL_OPS) == {launch_p.name}
    for kernel, step in {s.params["kernel"]: s for s in steps if s.primitive is launch_p}.items():
        text = triton_ir(
            kernel, *([Operand.of(x) for x in side] for side in (step.inputs, step.outputs))
        )
        binary = compile_ir(
            text,
            name=kernel.name,
            capability=card.capability,
            warps=kernel.warps,
            stages=kernel.stages,
        )
        assert binary.shared_bytes <= card.shared_bytes, kernel.name


@pytest.mark.parametrize(("name", "index"), [x for x in sample_ids() if "segment" not in x[0]])
def test_every_op(name, index):
    assert_compiles(FUNCTIONS[name], *samples("meta", dtype=torch.bfloat16)[name][index], A10)


@pytest.mark.parametrize(
    ("card", "dtype", "key_size"),
    [
        (H100, torch.bfloat16, 128),
        (A100, torch.bfloat16, 128),
        (L4, torch.bfloat16, 128),
        (A10, torch.bfloat16, 256),
        (A10, torch.float16, 128),
        (A10, torch.float32, 256),
    ],
)
def test_the_largest_tiles_of_the_rule(card, dtype, key_size):
    k = torch.empty(1, 8192, 1, key_size, dtype=dtype, device="meta")
    v, g = k.new_empty(1, 8192, 2, 128), k.new_empty(1, 8192, 2)
    assert_compiles(q7x2_jax.chunk_gated_delta_rule, (k, k, v), {"g": g, "beta": g}, card)
