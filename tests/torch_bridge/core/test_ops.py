"""Every built-in op behaves like one of torch's own, and computes what JAX does."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import q7x2_jax
import torch_bridge
from tests.support import assert_close, exact_with_gradients
from tests.support.layouts import misaligned, sliced, transposed
from tests.support.samples import (
    LAYER_ONLY,
    RESUMED,
    map_tensors,
    results_and_gradients,
    sample_ids,
    samples,
    tensors_of,
)
from tests.support.tensorcast import tensorcast_samples

every_sample = pytest.mark.parametrize(("name", "index"), sample_ids())
REGISTERED = sorted(
    name.removeprefix("q7x2::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("q7x2::")
    # The twins for XLA differ only in a tag, so one op stands for all.
    and ("_xla_" not in name or "conv1d_update" in name)
)


def op(name):
    return getattr(torch.ops.q7x2, name).default


def assert_all_close(got, wanted, bound=1e-5):
    for index, (x, y) in enumerate(zip(got, wanted, strict=True)):
        assert x.dtype == y.dtype
        assert_close(x, y, bound, f"tensor {index}")


class Recorder(TorchDispatchMode):
    """Collects the calls of the private ops behind the public ones."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.name(), args))
        return function(*args, **kwargs or {})


def marker_samples(device):
    x, token = torch.ones(2, 3, device=device, requires_grad=True), torch.tensor(0)
    calls = {
        "_internal_mark_region_begin": (x, 0),
        "_internal_mark_region_end": (x, 0),
        "_internal_copy_region": (x, 0),
        "_internal_wait_and_bind": (x, 1, [token]),
        "_internal_record": (x, 1),
        "_mark": (x, "wait_and_bind", 1, [token]),
        "_token": (x, 1),
    }
    return {name: [(args, {})] for name, args in calls.items()}


@pytest.mark.parametrize("name", REGISTERED)
def test_opcheck(device, name):
    known = samples(device) | tensorcast_samples(device) | marker_samples(device)
    calls = known.get(name, [])
    if not calls:
        owner = max((x for x in known if name.startswith("_" + x.lstrip("_"))), key=len)
        with Recorder() as recorder:
            for call in known[owner]:
                results_and_gradients(op(owner), *call)
        # A backward op has no derivative of its own.
        fresh = lambda x: x.detach().requires_grad_(x.requires_grad and "backward" not in name)  # noqa: E731
        calls = [
            (map_tensors(fresh, args), {})
            for found, args in recorder.calls
            if found == f"q7x2::{name}".replace("_xla_", "_")
        ][-1:]
    assert calls
    for args, kwargs in calls:
        torch.library.opcheck(op(name), args, kwargs)


@pytest.mark.parametrize(
    ("name", "index"),
    [
        x
        for x in sample_ids()
        if x != RESUMED and x[0] not in (*LAYER_ONLY, "cu_seqlens_from_segment_ids")
    ],
)
def test_values_and_gradients_are_the_definition(device, name, index):
    args, kwargs = samples(device)[name][index]
    function = getattr(torch_bridge, name)
    bound = function.__signature__.bind(*args, **kwargs).arguments
    arrays = {k: x.detach().cpu().numpy().copy() for k, x in bound.items() if torch.is_tensor(x)}
    options = {k: x for k, x in bound.items() if k not in arrays}
    got = results_and_gradients(function, args, kwargs)
    definition = getattr(q7x2_jax.reference, name)
    shapes = jax.tree.leaves(jax.eval_shape(lambda arrays: definition(**arrays, **options), arrays))
    weights = [np.sin(np.arange(x.size)).reshape(x.shape) for x in shapes]
    results, gradients = exact_with_gradients(definition, arrays, weights, **options)
    names = {id(x): k for k, x in bound.items()}
    wanted = results + [
        gradients[names[id(x)]] for x in tensors_of((args, kwargs)) if x.requires_grad
    ]
    for x, y in zip(got, wanted, strict=True):
        assert_close(x, y, 1e-4)


@every_sample
def test_any_layout_and_no_input_written(device, name, index):
    wanted = results_and_gradients(op(name), *samples(device)[name][index])
    for layout in (sliced, transposed, misaligned):
        args, kwargs = map_tensors(
            lambda x, layout=layout: layout(x.detach()).requires_grad_(x.requires_grad),
            samples(device)[name][index],
        )
        inputs = tensors_of((args, kwargs))
        before = [x.detach().clone() for x in inputs]
        got = results_and_gradients(op(name), args, kwargs)
        assert_all_close(got, wanted, 0)
        changed = [x for x, old in zip(inputs, before, strict=True) if not torch.equal(x, old)]
        pools = got[1:] if name == "_mixer_step" else got[-1:]
        assert list(map(id, changed)) == list(map(id, pools)) * ("state_indices" in kwargs)


@every_sample
def test_meta_tensors(name, index):
    args, kwargs = samples("cpu")[name][index]
    on_meta = map_tensors(
        lambda x: x.detach().to("meta").requires_grad_(x.requires_grad), (args, kwargs)
    )
    got, wanted = (results_and_gradients(op(name), *call) for call in (on_meta, (args, kwargs)))
    assert [(x.shape, x.dtype, x.is_meta) for x in got] == [
        (x.shape, x.dtype, True) for x in wanted
    ]


def rule_call(device, **sizes):
    return samples(device, **sizes)["chunk_gated_delta_rule"][1]


rule = torch_bridge.chunk_gated_delta_rule


def test_expanded_inputs_and_the_gradient_of_a_sum(device):
    (q, k, v), kwargs = rule_call(device)
    one_row = v[:1].detach().requires_grad_()
    rule(q, k, one_row.expand_as(v), **kwargs)[0].sum().backward()
    copy = one_row.detach().expand_as(v).contiguous().requires_grad_()
    out, _ = rule(q, k, copy, **kwargs)
    out.backward(torch.ones_like(out))
    assert_close(one_row.grad, copy.grad.sum(0, keepdim=True), 1e-6)


def test_retain_graph(device):
    args, kwargs = rule_call(device)
    loss = rule(*args, **kwargs)[0].square().sum()
    first, second = (torch.autograd.grad(loss, args, retain_graph=True) for _ in range(2))
    assert_all_close(first, second, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    def gradients(wrap):
        args, kwargs = rule_call(device)
        wrap(lambda *args: rule(*args, **kwargs)[0], *args).square().sum().backward()
        return [x.grad for x in (*args, kwargs["g"])]

    got = gradients(lambda f, *args: checkpoint(f, *args, use_reentrant=reentrant))
    assert_all_close(got, gradients(lambda f, *args: f(*args)), 0)


def test_changing_a_saved_input_is_noticed():
    (q, k, v), kwargs = rule_call("cpu")
    out, _ = rule(q, k, scaled := v * 2, **kwargs)
    scaled += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_what_is_not_supported_raises(device):
    (q, k, v), kwargs = rule_call(device)
    (first,) = torch.autograd.grad(rule(q, k, v, **kwargs)[0].square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        first.sum().backward()
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="forward-mode"),
    ):
        rule(q, k, torch.autograd.forward_ad.make_dual(v.detach(), torch.ones_like(v)), **kwargs)
    with pytest.raises(NotImplementedError, match="no gradient with state_indices"):
        torch_bridge.recurrent_gated_delta_rule(
            q, k, v, **samples(device)["recurrent_gated_delta_rule"][1][1]
        )


def test_inference_mode(device):
    wanted = rule(*rule_call(device)[0], **rule_call(device)[1])
    with torch.inference_mode():
        args, kwargs = rule_call(device)
        got = rule(*args, **kwargs)
        args, kwargs = samples(device)["recurrent_gated_delta_rule"][1]
        assert (
            torch_bridge.recurrent_gated_delta_rule(*args, **kwargs)[1] is kwargs["initial_state"]
        )
    assert all(x.is_inference() for x in got)
    assert_all_close(got, wanted, 0)


def test_autocast_narrows_the_activations_only(device):
    args, kwargs = rule_call(device)
    with torch.autocast(device, torch.bfloat16):
        got = rule(*args, **kwargs)
    assert_all_close(got, rule(*(x.bfloat16() for x in args), **kwargs), 0)


@pytest.mark.gpu
def test_pinned_memory_stays_on_the_cpu():
    args, kwargs = map_tensors(torch.detach, rule_call("cpu"))
    pinned = map_tensors(lambda x: x.pin_memory(), (args, kwargs))
    got = rule(*pinned[0], **pinned[1])
    assert all(x.is_cpu for x in got)
    assert_all_close(got, rule(*args, **kwargs), 0)


def block(q, k, v, *, g, beta, **options):
    out, state = rule(q.tanh(), k, v, g=g, beta=beta, **options)
    return torch_bridge.gated_rmsnorm(out, v) * 2, state


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_with_a_full_graph(device, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(
        block,
        fullgraph=True,
        dynamic=dynamic,
        backend="inductor" if device == "cuda" else "aot_eager",
    )
    for length in (21, 35):
        with torch.compiler.set_stance(
            "fail_on_recompile" if dynamic and length > 21 else "default"
        ):
            got = results_and_gradients(compiled, *rule_call(device, length=length))
        assert_all_close(got, results_and_gradients(block, *rule_call(device, length=length)), 1e-4)


def test_a_compiled_step_updates_its_pool(device):
    def step(*args, **kwargs):
        return torch_bridge.recurrent_gated_delta_rule(*args, **kwargs)[0] + 1

    calls = [samples(device)["recurrent_gated_delta_rule"][1] for _ in range(2)]
    functions = torch.compile(step, fullgraph=True), step
    got, wanted = (
        (f(*a, **k), k["initial_state"]) for f, (a, k) in zip(functions, calls, strict=True)
    )
    assert_all_close(got, wanted)


def test_export_with_a_dynamic_length(device):
    class Block(torch.nn.Module):
        def forward(self, q, k, v, g, beta):
            return block(q, k, v, g=g, beta=beta, normalize_qk=True)[0]

    short, long = (
        tensors_of(samples(device, length=n)["chunk_gated_delta_rule"][0]) for n in (21, 35)
    )
    program = torch.export.export(
        Block(), tuple(short), dynamic_shapes=[{1: torch.export.Dim("T", max=999)}] * 5
    )
    for module in (program.module(), program.run_decompositions().module()):
        assert_close(module(*long), Block()(*long), 1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"g": x["g"][:, 1:]}, ValueError, r"g must have shape \[B=2, T=21, Hv=4\]"),
        (lambda x: {"beta": x["beta"].double()}, TypeError, "beta must be float32, .*got float64"),
        (
            lambda x: {"g": x["g"].detach().numpy()},
            TypeError,
            "g must be of type Tensor, got ndarray",
        ),
        (lambda x: {"g": x["g"].to("meta")}, ValueError, "g must be on q's device"),
        (lambda x: {"g": x["g"].to_sparse()}, TypeError, "g must be a dense tensor"),
        (
            lambda x: {"cu_seqlens": x["cu_seqlens"] + 2**40},
            ValueError,
            "cu_seqlens must lie between",
        ),
        (
            lambda x: {"cu_seqlens": x["cu_seqlens"].flip(1)},
            ValueError,
            "cu_seqlens must never decrease",
        ),
        (lambda x: {"head_first": True}, TypeError, "unexpected keyword argument 'head_first'"),
    ],
)
def test_bad_input_is_named(change, error, message):
    args, kwargs = rule_call("cpu")
    with pytest.raises(error, match=message):
        rule(*args, **kwargs | change(kwargs))


@pytest.mark.parametrize(
    ("size", "implementation", "is_unsafe"),
    [(64, None, False), (64, "xla", True), (16400, None, True)],
)
@pytest.mark.filterwarnings("ignore::q7x2_jax.FallbackWarning")
def test_a_compiled_call_through_xla_stays_out_of_cuda_graphs(
    monkeypatch, size, implementation, is_unsafe
):
    card = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    with FakeTensorMode() as mode, torch._guards.tracing(torch._guards.TracingContext(mode)):
        x = torch.empty(3, size, device="cuda:0")
        graph = make_fx(
            lambda x: torch.ops.q7x2.gated_rmsnorm(x, x, implementation=implementation)
        )(x).graph
    (op,) = (node.target for node in graph.nodes if "q7x2" in str(node.target))
    assert (torch.Tag.cudagraph_unsafe in op.tags) == is_unsafe
