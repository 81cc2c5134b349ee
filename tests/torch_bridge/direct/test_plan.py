"""The direct path's bookkeeping, on a CPU. The interpreter runs each kernel on bare addresses."""

import contextlib
import ctypes
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch

from pallas_kernels.runtime.card import H100
from pallas_kernels.runtime.launch import Output, launch_p
from pallas_kernels.runtime.standalone import ALIGNMENT
from q7x2_jax._core.cost.work import nbytes
from tests.support import assert_close
from tests.support.layouts import misaligned, negated, sliced
from tests.support.samples import map_tensors, results_and_gradients, samples
from torch_bridge import _ops
from torch_bridge._core import execution
from torch_bridge._direct import plan


def memory_at(pointer, view):
    memory = (ctypes.c_char * nbytes(view)).from_address(pointer)
    return np.frombuffer(memory, view.dtype).reshape(view.shape)


@pytest.fixture
def go_directly(monkeypatch):
    """Switches to the direct path, and returns the list of the kernels that it then launches."""
    launched = []

    def launcher(source, programs, sizes, views):
        count = len(source.inputs)
        outputs = tuple(Output(x.shape, x.dtype) for x in views[count:])
        bind = partial(launch_p.bind, kernel=source.kernel, outputs=outputs)
        run = jax.jit(partial(bind, sizes=sizes, programs=programs))

        def launch(pointers, stream):
            assert not any(x % ALIGNMENT for x in pointers)
            arrays = list(map(memory_at, pointers, views))
            inputs = arrays[: count - source.kernel.in_place]
            inputs += arrays[len(arrays) - source.kernel.in_place :]
            with jax.default_device(jax.devices("cpu")[0]):
                results = list(map(np.array, run(*inputs)))
            for array, result in zip(arrays[count:], results, strict=True):
                array[...] = result
            launched.append(source.kernel.name)

        return launch

    def switch():
        stand_ins = {
            "_card": lambda _: H100,
            "Context": contextlib.nullcontext,
            "raw_stream": lambda _: 0,
            "load_together": lambda *_: None,
            "compilation_of": lambda source, *_: SimpleNamespace(function=lambda: source),
            "Launcher": launcher,
            "dense": lambda x: x.clone(memory_format=torch.contiguous_format),  # As on a GPU.
        }
        for name, value in stand_ins.items():
            monkeypatch.setattr(plan, name, value)
        monkeypatch.setattr(execution, "_may_launch", lambda *_: True)
        execution._route.cache_clear()
        return launched

    yield switch
    execution._route.cache_clear()


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("causal_conv1d", 0),
        ("chunk_gated_delta_rule", 1),
        ("_mixer_step", 0),
        ("_mixer_step", 1),
        ("_rule_summary", 0),
    ],
)
def test_a_plan_gives_what_xla_does_however_the_tensors_lie(go_directly, name, index):
    def run(change):
        call = map_tensors(change, samples("cpu")[name][index])
        return results_and_gradients(getattr(_ops, name.lstrip("_")), *call)

    wanted, launched = run(torch.clone), go_directly()
    for change in (torch.clone, sliced, misaligned, negated):
        launched.clear()
        for got, right in zip(run(change), wanted, strict=True):
            assert_close(got, right, 1e-4, change.__name__)
        assert launched


def test_a_plan_sums_a_float_mask(go_directly):
    launched, x, mask = go_directly(), torch.ones(2, 3, 4), torch.tensor([[0.0, 1, 1], [0, 0, 0]])
    assert torch.equal(_ops.apply_padding_mask(x, mask)[..., 0], mask)
    assert _ops.apply_padding_mask(x, 0 * mask).isnan().all()
    assert len(launched) == 4
