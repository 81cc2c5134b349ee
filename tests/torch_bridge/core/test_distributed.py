"""The bridge in a job of several ranks."""

import jax
import pytest
import torch

from tests.support.processes import run_two
from tests.torch_bridge.core.two_ranks import CHECKS
from torch_bridge._core import runtime as _runtime


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    store = (tmp_path_factory.mktemp("ranks") / "store").as_uri()
    return run_two(
        "-m", "tests.torch_bridge.core.two_ranks", store, JAX_DISABLE_MOST_OPTIMIZATIONS="1"
    )


@pytest.mark.parametrize("check", [x.__name__ for x in CHECKS])
def test_on_two_ranks(outputs, check):
    for output in outputs:
        assert f"passed {check}\n" in output, output


@pytest.mark.parametrize(
    ("environment", "rank", "in_use", "visible"),
    [
        ({}, None, [1], "all"),
        ({}, 6, [3], "3"),
        ({}, 6, [], "2"),
        ({"LOCAL_RANK": "1"}, None, [], "1"),
        ({"LOCAL_RANK": "1"}, 1, [2, 3], "2,3"),
        ({"LOCAL_RANK": "1", "JAX_CUDA_VISIBLE_DEVICES": "0,1"}, 1, [1], "all"),
    ],
)
def test_jax_is_shown_only_a_rank_s_own_gpus(monkeypatch, environment, rank, in_use, visible):
    """On a stand-in for a host with four GPUs."""
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: rank is not None)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(in_use))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 2**20 * (index in in_use))
    monkeypatch.setattr(_runtime, "backends_are_initialized", lambda: False)
    seen = []
    monkeypatch.setattr(jax, "devices", lambda: seen.append(jax.config.values[_runtime._VISIBLE]))
    _runtime.start_jax()
    assert seen == [visible]
    assert jax.config.values[_runtime._VISIBLE] == "all"
