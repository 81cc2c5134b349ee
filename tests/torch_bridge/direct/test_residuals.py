"""On the direct path, a backward pass takes its forward pass's residuals."""

import collections

import jax
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import q7x2_jax
import torch_bridge
from pallas_kernels.runtime.card import H100
from tests.support.jobs import program_for
from tests.support.samples import results_and_gradients, samples
from torch_bridge._core.torch_internals import has_saving_hooks
from torch_bridge._direct import driver
from torch_bridge._direct.residuals import hand_over


def programs(function, args, kwargs):
    return [program_for(function, args, kwargs, H100, backward=x) for x in (False, True)]


def kernels(program):
    return collections.Counter(
        step.params["kernel"].name for step in program.steps if "kernel" in step.params
    )


def rule_call(device, length=5003, size=128):
    k, v = (torch.randn(1, length, heads, size, device=device).bfloat16() for heads in (2, 4))
    g, beta = torch.rand(2, 1, length, 4, device=device)
    args = [x.requires_grad_() for x in (k, k.clone(), v)]
    return args, {"g": -g / 16, "beta": beta, "normalize_qk": True}


def interpret(program, arguments):
    def run(arguments):
        buffers = dict(enumerate(arguments))

        def read(values):
            return [buffers[x.buffer].reshape(x.shape) for x in values]

        for step in program.steps:
            made = jax.tree.leaves(step.primitive.bind(*read(step.inputs), **step.params))
            buffers.update(zip((x.buffer for x in step.outputs), made, strict=True))
        return read(program.results)

    return jax.jit(run)(arguments)


def test_the_starts_of_the_splits_are_found_once():
    forward, backward = programs(q7x2_jax.chunk_gated_delta_rule, *rule_call("meta"))
    keeping, taking = hand_over(forward, backward)
    assert keeping.steps == forward.steps
    assert len(keeping.results) == len(forward.results) + 1
    assert kernels(backward) - kernels(taking) == dict.fromkeys(
        [f"delta_rule_{x}" for x in ("decays", "lookback", "fused_summary", "join")], 1
    )


def test_the_gradients_are_the_same():
    call = samples("meta")["parametric_attention_pool"][0]
    forward, backward = programs(q7x2_jax.parametric_attention_pool, *call)
    keeping, taking = hand_over(forward, backward)
    rng = np.random.default_rng(0)
    arguments = [x and rng.uniform(0, 9, x.shape).astype(x.dtype) for x in backward.arguments]
    _, *kept = interpret(keeping, arguments[: len(forward.arguments)])
    assert len(taking.steps) < len(backward.steps)
    jax.tree.map(
        np.testing.assert_array_equal,
        interpret(taking, arguments + kept),
        interpret(backward, arguments),
    )


def test_nothing_is_kept_for_no_gain_or_beyond_the_size_of_the_inputs():
    assert (
        hand_over(*programs(q7x2_jax.gated_rmsnorm, *samples("meta")["gated_rmsnorm"][0])) is None
    )
    forward, backward = programs(q7x2_jax.chunk_gated_delta_rule, *rule_call("meta", 200, 16))
    assert kernels(forward).keys() & kernels(backward).keys()
    assert hand_over(forward, backward) is None


def test_saving_hooks_are_seen():
    with torch.autograd.graph.save_on_cpu():
        assert has_saving_hooks()
    assert not has_saving_hooks()


@pytest.mark.gpu
def test_fewer_launches_give_the_same_bits(monkeypatch):
    launches, launch = [], driver.Launcher.__call__
    monkeypatch.setattr(
        driver.Launcher, "__call__", lambda *args: (launches.append(args[0]), launch(*args))
    )
    call = rule_call("cuda")
    shared = results_and_gradients(torch_bridge.chunk_gated_delta_rule, *call)
    fewer = len(launches)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        plain = results_and_gradients(torch_bridge.chunk_gated_delta_rule, *call)
    assert 0 < fewer < len(launches) - fewer
    assert all(map(torch.equal, shared, plain))


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_mode_around_the_backward_pass_alone(checkpointed):
    args, kwargs = rule_call("cuda")

    def rule(*args):
        return torch_bridge.chunk_gated_delta_rule(*args, **kwargs)[0].sum()

    loss = checkpoint(rule, *args, use_reentrant=False) if checkpointed else rule(*args)
    with FlopCounterMode(display=False):
        found = torch.autograd.grad(loss, args)
    assert all(map(torch.equal, found, torch.autograd.grad(rule(*args), args)))
