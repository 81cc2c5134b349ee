"""Calls of different lengths share compiled code, on both paths."""

import collections
import random
import threading
from functools import partial

import pytest
import torch

import torch_bridge
from pallas_kernels.runtime.card import H100
from pallas_kernels.runtime.launch import launch_p
from pallas_kernels.runtime.standalone import Operand
from q7x2_jax._ops.delta_rule import chunked as chunk_rule
from tests.support import assert_close
from tests.support.jobs import program_for
from tests.support.models import small_model, tokens
from tests.support.samples import results_and_gradients, sample_ids, samples
from torch_bridge._core import notice
from torch_bridge._direct import compilation
from torch_bridge._general import run as _general


def sizes(varying):
    """200 lengths from 1 to 8,192, as many short ones as long ones."""
    chance = random.Random(0)
    lengths = {1, 8192}
    while len(lengths) < 200:
        lengths.add(chance.choice([chance.randint(1, 8192), round(2 ** chance.uniform(0, 13))]))
    for length in chance.sample(sorted(lengths), 200):
        batch, count = (chance.randint(1, 8), chance.randint(1, 16)) if varying else (1, 1)
        yield {"batch": batch, "length": length, "count": count}


def rule_tensors(device, batch, length, count, heads=2, size=16):
    q = torch.ones(batch, length, heads, size, device=device, dtype=torch.bfloat16)
    g = torch.zeros(batch, length, heads, device=device)
    offsets = torch.linspace(0, length, count + 1).long().expand(batch, -1).to(device)
    state = torch.zeros(batch * count, heads, size, size, device=device)
    return (q, q, q), {
        "g": g,
        "beta": g,
        "initial_state": state,
        "cu_seqlens": offsets,
        "output_final_state": True,
    }


limits = pytest.mark.parametrize(("varying", "most"), [(False, 16), (True, 32)])


@limits
def test_the_general_path_compiles_a_few_sizes(monkeypatch, varying, most):
    seen = set()

    def compiled(job, specs):  # Compiling them would only take time.
        seen.add(specs)
        return lambda q, k, v, g, beta, state, *_: [v, state]

    monkeypatch.setattr(_general, "_compiled", compiled)
    _general._exact_shapes.cache_clear()
    for size in sizes(varying):
        args, kwargs = rule_tensors("cpu", **size, heads=1, size=2)
        torch.ops.q7x2.chunk_gated_delta_rule(*args, **kwargs)
    _general._exact_shapes.cache_clear()
    assert 8 <= len(seen) <= most


@torch.no_grad()
def test_a_patched_model_compiles_each_op_three_times_for_all_short_lengths(monkeypatch):
    seen, compile_job = collections.defaultdict(set), _general._compiled

    def compiled(job, specs):
        seen[job.definition.name].add((job, specs))
        return compile_job(job, specs)

    monkeypatch.setattr(_general, "_compiled", compiled)
    model = torch_bridge.patch_transformers(small_model("qwen3_5"))
    for length in [1, 5, 256, *random.Random(0).sample(range(2, 256), 17)]:
        model(tokens(length=length))
    assert len(seen) == 5
    assert max(map(len, seen.values())) == 3


def test_a_slow_compilation_is_announced_once(monkeypatch, caplog):
    monkeypatch.setattr(notice, "_unsaid", threading.Lock())
    for name, patience in (("quick", 1000), ("slow", 0), ("later", 0)):
        monkeypatch.setattr(notice, "_PATIENCE_SECONDS", patience)
        with notice.noticing_slow_compilation(name):
            timers = [x for x in threading.enumerate() if getattr(x, "args", None) == [name]]
            for timer in timers * (not patience):
                timer.join()
    assert [x.getMessage().split(",")[0] for x in caplog.records] == ["slow is compiling"]


@pytest.mark.parametrize(("name", "index"), [x for x in sample_ids() if x[0] != "_rule_summary"])
def test_padded_calls_give_what_exact_ones_do(monkeypatch, name, index):
    op = getattr(torch.ops.q7x2, name)
    found = []
    for exact in (True, False):
        monkeypatch.setattr(_general, "_runs_exact", lambda *_, exact=exact: exact)
        found.append(results_and_gradients(op, *samples("cpu")[name][index]))
    for wanted, got in zip(*found, strict=True):
        assert got.is_contiguous()
        assert_close(got, wanted, 1e-5)


def test_padding_between_rows_may_hold_nan(monkeypatch):
    monkeypatch.setattr(_general, "_runs_exact", lambda *_: False)
    op, found = torch.ops.q7x2.causal_conv1d, []
    for value in (0, torch.nan):
        args, kwargs = samples("cpu")["causal_conv1d"][0]
        kwargs["cu_seqlens"] = torch.tensor([[0, 4, 15], [6, 6, 21]])
        args[0].data[0, 15:] = args[0].data[1, :6] = value
        found.append(results_and_gradients(op, args, kwargs))
    assert all(map(torch.equal, *found))


def test_the_direct_path_needs_a_few_kernels():
    """Without a GPU: what a plan would compile."""
    variants = collections.defaultdict(set)
    for size in [*sizes(False), *sizes(True)][::4]:
        args, kwargs = rule_tensors("meta", **size, heads=8, size=128)
        for step in program_for(chunk_rule.chunk_gated_delta_rule, args, kwargs, H100).steps:
            assert step.primitive is launch_p
            kernel = step.params["kernel"]
            variants[kernel.name].add((kernel, *map(Operand.of, step.inputs + step.outputs)))
    assert 1 <= max(map(len, variants.values())) <= 4


@pytest.mark.gpu
@limits
def test_the_direct_path_compiles_a_few_kernels(monkeypatch, varying, most):
    compiled = collections.Counter()

    def counting(compiler, code, *arguments, **options):
        compiled[options.get("name") or code.kernel.name] += 1
        return compiler(code, *arguments, **options)

    for name in ("compile_ir", "compile_kernel"):
        monkeypatch.setattr(compilation, name, partial(counting, getattr(compilation, name)))
    for size in sizes(varying):
        args, kwargs = rule_tensors("cuda", **size, heads=3 + varying, size=128)
        out, _ = torch.ops.q7x2.chunk_gated_delta_rule(*args, **kwargs)
        assert not out.any()
    assert 1 <= max(compiled.values()) <= most
