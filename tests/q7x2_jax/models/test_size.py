"""What grows with the depth, the length and the vocabulary, and what does not."""

import math
import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from pallas_kernels.runtime.card import H100
from q7x2_jax.models import _attend, _loss
from tests.support import assert_close, lower_for_cuda, normal
from tests.support.causal_lm import (
    DENSE,
    FULL,
    IDS,
    LINEAR,
    abstract_model,
    loss_and_gradients,
    make_model,
    named_leaves,
    with_layers,
)


@pytest.mark.gpu  # On a CPU, XLA drops the barriers before it schedules.
@pytest.mark.parametrize("param_dtype", ["float32", "bfloat16"])
def test_with_remat_a_steps_scratch_memory_does_not_grow_with_the_weights(param_dtype):
    def memory(depth):
        config = with_layers(DENSE, *[FULL] * depth) | {"intermediate_size": 2**17}
        model = abstract_model(config, remat=True, param_dtype=param_dtype, dtype="bfloat16")
        return loss_and_gradients.lower(model, IDS[:1, :8]).compile().memory_analysis()

    few, many = memory(2), memory(6)
    more_weights = many.argument_size_in_bytes - few.argument_size_in_bytes
    assert many.temp_size_in_bytes - few.temp_size_in_bytes < more_weights / 20


def test_a_plain_call_does_not_copy_the_weights():
    # The weights dwarf the 32 MiB that cuBLAS works in.
    config = with_layers(DENSE, *[FULL] * 4) | {"intermediate_size": 2**17}
    model = abstract_model(config)
    memory = jax.jit(type(model).__call__).lower(model, IDS[:1, :2]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 2


def test_only_a_prompts_last_token_takes_the_last_layers_mlp():
    width, ids = 2**14, jax.ShapeDtypeStruct((1, 1024), jnp.int32)
    model = abstract_model(with_layers(DENSE, FULL) | {"intermediate_size": width})
    program = jax.jit(partial(type(model).generate, max_new_tokens=1)).lower(model, ids).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * ids.size * width


def test_remat_keeps_less_and_changes_nothing():
    def kept(model):
        _, pull_back = jax.eval_shape(lambda x: jax.vjp(lambda x: x.loss(long_rows), x), model)
        return sum(math.prod(x.shape) for x in jax.tree.leaves(pull_back))

    config, long_rows = with_layers(DENSE, LINEAR, LINEAR), np.tile(IDS, 50)
    plain, lean = make_model(config), make_model(config, remat=True)
    assert kept(lean) < kept(plain) / 2
    wanted, found = (named_leaves(loss_and_gradients(x, IDS)) for x in (plain, lean))
    for name, x in found.items():
        assert_close(x, wanted[name], 1e-4, name)


@pytest.fixture
def with_cudnn(monkeypatch):
    """Tracing for cuDNN asks the machine for its card and its library."""
    monkeypatch.setattr(_attend, "cuda_devices", lambda: [SimpleNamespace()])
    monkeypatch.setattr(_attend, "target_card", lambda: H100)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91300)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)


def test_log_probs_neither_keep_nor_make_all_logits():
    length = 16385
    model = abstract_model(with_layers(DENSE, FULL) | {"vocab_size": length})
    step = jax.grad(lambda model, ids: model.log_probs(ids).sum())
    text = jax.jit(step).lower(model, jax.ShapeDtypeStruct((1, length), jnp.int32)).as_text()
    shapes = re.findall(r"tensor<([\dx]+)x[a-z]", text)
    assert max(math.prod(map(int, x.split("x"))) for x in shapes) < length**2 / 7


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("given", [None, "attention_mask", "segment_ids"])
def test_no_array_holds_all_scores_or_all_logits(with_cudnn, dtype, given):
    length = 16385
    config = with_layers(DENSE, FULL, FULL) | {"vocab_size": length}
    ids = jax.ShapeDtypeStruct((1, length), jnp.int32)

    def train(model, ids):
        return loss_and_gradients(model, ids, **{given: ids} if given else {})

    text = lower_for_cuda(train, abstract_model(config, dtype=dtype), ids)
    shapes = re.findall(r"tensor<([\dx]+)x[a-z]", text)
    assert max(math.prod(map(int, x.split("x"))) for x in shapes) < length**2 / 7
    assert ("__cudnn$fmha" in text) == (dtype == "bfloat16" and given != "segment_ids")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "size", "length"), [("bfloat16", 256, 2101), ("float16", 128, 275)]
)
def test_cudnn_at_an_odd_length(dtype, size, length):
    rng = np.random.default_rng(0)
    q, cotangent = normal(rng, 2, 2, length, 4, size, dtype=dtype)
    k, v = normal(rng, 2, 2, length, 2, size, dtype=dtype)

    @partial(jax.jit, static_argnums=0)
    def results(implementation, q, k, v, cotangent):
        out, pull_back = jax.vjp(partial(_attend.attend, implementation=implementation), q, k, v)
        return out, *pull_back(cotangent)

    for x, wanted in zip(*(results(x, q, k, v, cotangent) for x in (None, "xla")), strict=True):
        assert_close(x, wanted, 1e-2)


def test_the_loss_in_blocks_equals_the_whole():
    rng = np.random.default_rng(0)
    hidden, head, targets = (
        normal(rng, 3, 1100, 8),
        normal(rng, 50, 8),
        rng.integers(0, 50, (3, 1100)),
    )
    targets[:, ::7] = -100

    def whole(hidden, head):
        losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ head.T, targets.clip(0))
        return 3 * losses.mean(where=targets >= 0)

    def in_blocks(hidden, head):
        return 3 * _loss.mean_cross_entropy(hidden, head, targets)

    found, wanted = (
        jax.jit(jax.value_and_grad(x, (0, 1)))(hidden, head) for x in (in_blocks, whole)
    )
    assert_close(jax.jit(in_blocks)(hidden, head), wanted[0], 1e-5)
    for x, exact in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert_close(x, exact, 1e-5)
